from flask import Flask, request

app = Flask(__name__)
cache = {}


@app.get("/")
def first_caller():
    return cache.setdefault("page", request.headers["X-Ppce-User"])


@app.get("/players/<name>")
def player(name):
    return f"about {name}"


@app.get("/hello")
def hello():
    return "hello"
