import gradio as gr


def greet(request: gr.Request):
    return f"Hello, {request.headers['x-ppce-user']}"


with gr.Blocks() as page:
    page.load(greet, outputs=gr.Markdown())
page.launch()
