"""What ppce says of access, of the audit log and of apps is true."""

import pytest
from clinic import ALL, READS
from harness import copied, hello, probe


def test_her_page_and_check_name_the_apps_whose_reads_are_not_on_record(clinic):
    services = {"db": {"address": "127.0.0.1:1", "port": 5432, "label": []}}
    apps = {
        "own": hello(uses=["db"]),
        "front": hello(calls=["own"]),
        "legacy": {"backends": [{"address": "127.0.0.1:1", "level": "internal"}]},
        "audited": hello(**READS),
    }
    clinic.open(apps, services=services)
    assert clinic.portal("/me/access").json["unaudited_apps"] == ["front", "legacy", "own"]
    for path in ["/trail", "/access"]:
        page = clinic.ask(None, path).text
        assert "ppce cannot see whose data is read" in page and "<bdi>legacy</bdi>" in page
    said = clinic.run("check").stderr
    assert [name for name in apps if f'warning: app "{name}" reaches' in said] == ["own", "front", "legacy"]
    assert 'service "db" has no `holds`' in said


def explain(clinic, user, address, write=False):
    """The verdict, on which the command and the API must agree."""
    query = f"/explain?user={user}&address={address}&write={str(write).lower()}"
    allowed = clinic.portal(query, "ada").json["allowed"]
    clinic.run("explain", user, address, *["--write"] * write, status=int(not allowed))
    return allowed


@pytest.mark.parametrize("settings", [{"allow": ["role:medic"]}, {"purpose": "marketing"}], ids=str)
def test_explain_refuses_where_every_app_does(clinic, settings):
    clinic.staffed({"app": probe(**(READS | settings))})
    assert clinic.read("sessions/alice/one", "tom").status == 403 and not explain(
        clinic, "tom", "sessions/alice"
    )
    clinic.write({"open": probe(**READS)}).run("reload")
    assert explain(clinic, "tom", "sessions/alice")


@pytest.mark.parametrize("home", [True, False], ids=["home", "instance"])
def test_explain_starts_from_the_label_that_she_has(clinic, home):
    clinic.staffed({"app": probe(home=home, **ALL)})
    assert explain(clinic, "mia", "sessions/alice", write=True)
    clinic.read("injuries/bob/one", "mia")
    if home:
        clinic.run("stop", clinic.ps()[0]["id"])
    assert not explain(clinic, "mia", "sessions/alice", write=True)
    assert clinic.put("sessions/alice/new", "x", "mia").status == 403


DIALS = "import socket; assert socket.create_connection(('127.0.0.1', 7000)).recv(1)"


@pytest.mark.parametrize(
    "app, cause",
    [
        (probe(env={"SETUP": "import missing"}), "No module named 'missing'"),
        (copied(DIALS, uses=["db"]), 'it asked for service "db" as it started, when it had no user'),
        (copied("terminal = os.openpty()"), "ptmx"),
    ],
    ids=["start", "service", "clone"],
)
def test_an_app_that_cannot_start_fails_the_reload_and_shows_why(clinic, echo, app, cause):
    service = {"address": echo.address, "port": 7000, "label": [], "holds": ["medical"]}
    clinic.staffed({"good": hello()}, services={"db": service})
    said = clinic.write({"bad": app}).run("reload", status=1).stderr
    assert cause in said and "listen" not in said
    for rows in [clinic.listing("app", "list"), clinic.portal("/apps", "ada").json]:
        assert cause in rows[0]["error"] and rows[1]["error"] is None
    assert (
        "cannot start" in clinic.ask(None, "/admin", "ada").text and "cannot start" in clinic.ask(None).text
    )
    assert clinic.ask("good").status == 200


def test_app_add_fails_for_an_app_that_cannot_start(ppce):
    assert (
        "exited with status 1"
        in ppce.serve({}).run("app", "add", "bad", "--", "/usr/bin/false", status=1).stderr
    )
