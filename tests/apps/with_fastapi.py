from fastapi import FastAPI, Request
from fastapi.responses import PlainTextResponse

app = FastAPI()
cache = {}


@app.get("/", response_class=PlainTextResponse)
async def first_caller(request: Request):
    return cache.setdefault("page", request.headers["X-Ppce-User"])


@app.get("/hello", response_class=PlainTextResponse)
def hello():
    """Without `async`, it runs in a thread pool."""
    return "hello"
