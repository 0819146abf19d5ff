import marimo

app = marimo.App()


@app.cell
def _():
    import marimo as mo

    mo.md(f"Hello, {mo.app_meta().request.headers['x-ppce-user']}")
