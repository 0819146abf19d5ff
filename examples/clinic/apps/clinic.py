"""The clinic's four apps in Flask. Like the unikernels, none of them checks who is asking."""

import json
import os
from typing import Any
from urllib.error import HTTPError
from urllib.parse import quote, unquote
from urllib.request import Request, urlopen

from flask import Flask, render_template, request
from markupsafe import Markup

training, chart, injuries, squad = (Flask(__name__) for _ in range(4))


def ppce(*parts: str, method: str = "GET", body: object = None) -> bytes:
    """One request to the instance API. A refusal raises HTTPError."""
    url = "/".join([os.environ["PPCE_URL"], *(quote(part, safe="") for part in parts)])
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(url, data, {"Content-Type": "application/json"}, method=method)) as answer:
        return bytes(answer.read())


def read_all(*folder: str) -> dict[str, Any]:
    """The first 1,000 records of a folder. A longer listing has a Link header to its next page."""
    return {key: json.loads(ppce("data", *folder, key)) for key in json.loads(ppce("data", *folder, ""))}


def page(title: str, **content: object) -> str:
    return render_template("page.html", title=title, label=json.loads(ppce("whoami"))["label"], **content)


@training.errorhandler(HTTPError)
@injuries.errorhandler(HTTPError)
@squad.errorhandler(HTTPError)
def refusal(error: HTTPError) -> tuple[str, int]:
    return page("ppce said no", text=json.load(error)["error"]), error.code


@training.get("/")
def players() -> str:
    return page("Training", players=json.loads(ppce("data", "sessions", "")))


@training.route("/players/<player>", methods=["GET", "POST"])
def sessions(player: str) -> str:
    if request.method == "POST":
        session = {"kind": "added", "load": request.form.get("load", 0, type=int)}
        ppce("data", "sessions", player, request.form["date"], method="PUT", body=session)
    records = read_all("sessions", player)
    svg = ppce("call", "chart", method="POST", body=[record["load"] for record in records.values()])
    return page(f"Training of {player}", chart=Markup(svg.decode()), records=records, form="session")


@chart.post("/")
def bars() -> str:
    values = [max(int(value), 0) for value in request.get_json()]
    return render_template("chart.svg", heights=[value * 100 // max(*values, 1) for value in values])


@injuries.get("/")
def history() -> str:
    # The bug: nothing checks that the user may see the player whom she names.
    player = request.args.get("player") or unquote(request.headers["X-Ppce-User"])
    return page(f"Injuries of {player}", records=read_all("injuries", player), form="player")


@squad.get("/")
def average() -> str:
    mean = json.loads(ppce("data", "reports", "squad_load"))["value"]
    return page(f"The mean load is about {int(mean)}", text="Over the players who consented, with noise")
