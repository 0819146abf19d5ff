"""Services: the only way out of an instance."""

import sys

import pytest
from clinic import ABOUT, READS
from harness import TALK, probe


def test_an_app_with_its_own_postgresql_is_checked_by_its_urls(clinic, postgres):
    address = f"{postgres.host}:{postgres.port}"
    services = {"db": {"address": address, "port": 5432, "label": ["internal"], "holds": ["training"]}}
    app = probe(about=ABOUT, per="person", uses=["db"], **READS) | {"command": [sys.executable, "probe.py"]}
    clinic.open({"app": app}, services=services)

    def query(under, sql):
        code = f"""
import pg8000.native
try:
    db = globals().get("db") or pg8000.native.Connection("app", database="postgres", timeout=10, ssl_context=False)
    result = db.run({sql!r})
except (pg8000.native.InterfaceError, ConnectionError):
    result = "cut"
"""
        return clinic.ask("app", f"{under}/run", "mia", "POST", code.encode()).json

    assert query("/players/alice", "CREATE TABLE t AS SELECT generate_series(1, 100000) n") is None
    assert len(query("/players/bob", "SELECT n FROM t")) == 100000
    assert clinic.label("mia", under="/players/bob") == ["internal", "training:bob"]
    assert query("", "SELECT 1") == "cut"
    clinic.read("sessions/alice/one", "mia", under="/players/alice")
    assert query("/players/alice", "SELECT count(*) FROM t") == [[100000]]
    clinic.read("injuries/alice/one", "mia", under="/players/alice")
    assert query("/players/alice", "SELECT 1") == "cut"
    assert clinic.trail("bob", event="connect", user="mia")
    assert "trusted to keep people apart" in clinic.run("check").stdout


@pytest.mark.both_relays
def test_a_connection_is_cut_before_the_label_passes_the_services(clinic, echo):
    services = {"log": {"address": echo.address, "port": 443, "label": ["internal"]}}
    clinic.open({"app": probe(uses=["log"], **READS)}, services=services)
    assert clinic.inside(TALK + "line = dial(443); result = talk(line, 'hello')") == "HELLO"
    assert clinic.label() == ["internal"] and clinic.read("reports/one").status == 200
    assert clinic.inside("result = talk(line, 'still')") == "STILL"
    leak = """
import urllib.request
secret = urllib.request.urlopen(os.environ["PPCE_URL"] + "/data/sessions/alice/one").read().decode()
result = [talk(line, secret), talk(dial(443), secret)]"""
    assert clinic.inside(leak) == ["", ""] and echo.heard == b"hellostill"
    assert "holds data" in clinic.entries(event="refused", action="connect")[0]["reason"]


def test_only_a_declared_service_within_the_ceiling_is_reached(clinic, echo):
    port = echo.server_address[1]
    services = {"vault": {"address": echo.address, "label": ["confidential"]}}
    clinic.open({"app": probe(uses=["vault"]), "other": probe()}, services=services)
    attempt = TALK + f"line = dial({port}); result = talk(line, 'hi')"
    assert [clinic.inside(attempt, user) for user in ["alice", "tom"]] == ["", "HI"]
    assert clinic.inside(attempt, "tom", "other") == {"errno": 111} and echo.heard == b"hi"
    services["vault"]["label"] = ["internal"]
    clinic.write().run("reload")
    assert clinic.inside("result = talk(line, 'more')", "tom") == "" and echo.heard == b"hi"


@pytest.mark.both_relays
def test_a_unikernel_reaches_a_service_in_the_same_way(clinic, echo, guest):
    services = {"log": {"address": echo.address, "port": 514, "label": ["internal"]}}
    clinic.open({"app": {"unikernel": guest("relay"), "uses": ["log"], **READS}}, services=services)

    def send(port, text):
        return clinic.ask("app", f"/service?port={port}", method="POST", body=text)

    assert send(514, "hello").text == "HELLO" and send(515, "other").status == 502
    clinic.read("sessions/alice/one")
    assert send(514, "secret").text != "SECRET" and echo.heard == b"hello"


def test_two_things_on_one_port_are_refused_with_the_remedy(clinic):
    services = {name: {"address": f"127.0.0.{last}:5432", "label": []} for name, last in [("a", 1), ("b", 2)]}
    clinic.write({"app": probe(uses=["a", "b"])}, services=services)
    assert "`port` in [services.b]" in clinic.run("check", status=2).stderr


@pytest.mark.both_relays
def test_a_path_that_names_a_person_cuts_a_service_that_may_not_hold_her_data(clinic, echo):
    services = {"log": {"address": echo.address, "port": 514, "label": []}}
    clinic.open({"app": probe(uses=["log"], about=ABOUT, purpose="care")}, services=services)
    assert clinic.inside(TALK + "line = dial(514); result = talk(line, 'hello')") == "HELLO"
    told = clinic.ask("app", "/players/alice/run", method="POST", body="result = talk(line, 'hers')")
    assert told.json == "" and echo.heard == b"hello"
