from shiny import App, render, ui


def server(input, output, session):
    @render.text
    def greeting():
        return f"Hello, {session.http_conn.headers['x-ppce-user']}"


app = App(ui.page_fluid(ui.output_text("greeting")), server)
