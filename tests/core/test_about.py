"""Apps whose paths name a person."""

import sys
from pathlib import Path

import pytest
from clinic import ABOUT, ALL
from harness import free_port, probe, running


def app(**settings):
    return probe(about=ABOUT, purpose="care", **settings)


@pytest.mark.both_relays
def test_a_path_that_names_a_person_is_checked_and_on_record(clinic):
    clinic.open({"app": app()})
    assert clinic.ask("app", "/players/Alice/chart?secret=query", "tom").status == 200
    assert clinic.label("tom") == ["training:alice"]
    [row] = clinic.trail("alice", event="read")
    assert (row["user"], row["app"], row["purpose"], row["tags"]) == (
        "tom",
        "app",
        "care",
        ["training:alice"],
    )
    refusals = [
        clinic.ask("app", path, "tom")
        for path in ["/players/bob", "/players/nobody", "/PLAYERS/b%6Fb/", "/x/../players/bob"]
    ]
    assert {(it.status, it.body) for it in refusals} == {(403, refusals[0].body)}
    for path in [
        "//players/bob",
        "//x/players/bob",
        "/players/alice%2F..%2Fbob",
        "/players;x/bob",
        "/players/alice/..;/bob",
        "/%2570layers/bob",
    ]:
        assert clinic.ask("app", path, "tom").status == 400
    assert len(clinic.ask("app", "/seen", "tom").json) == 2
    assert sum(row.get("count", 1) for row in clinic.entries("--person", "bob", event="refused")) == 3
    assert b"query" not in clinic.state_bytes()


@pytest.mark.both_relays
def test_each_path_on_a_kept_connection_is_judged(clinic):
    clinic.open({"app": app()})
    over, names = clinic.connect("app"), ["alice", "alice", "bob"] * 3
    statuses = [clinic.ask("app", f"/players/{name}", "tom", over=over).status for name in names]
    assert statuses == [200, 200, 403] * 3


def test_the_path_is_matched_as_the_app_receives_it(clinic):
    clinic.open({"app": app(path="/gym")})
    assert [clinic.ask("app", f"/gym/players/{name}", "tom").status for name in ["alice", "bob"]] == [
        200,
        403,
    ]
    clinic.apps["app"]["strip_path"] = False
    assert "with /gym in front" in clinic.write().run("check", status=2).stderr


@pytest.mark.both_relays
def test_each_person_gets_an_instance_that_reaches_her_alone(clinic):
    clinic.open({"app": probe(about=ABOUT, per="person", **ALL)})
    hers, his, again, nobodys = (
        clinic.ask("app", path, "mia").instance
        for path in ["/players/alice", "/players/bob", "/players/ALICE/x", "/"]
    )
    assert hers == again and len({hers, his, nobodys, clinic.ask("app", "/players/alice").instance}) == 4
    for name, other in [("alice", "bob"), ("bob", "alice")]:
        under = f"/players/{name}"
        assert clinic.read("sessions/", "mia", under=under).json == [name]
        assert clinic.read(f"sessions/{other}/one", "mia", under=under).status == 403
        assert clinic.put(f"sessions/{name}/note", "seen", "mia", under=under).status == 204
    assert (
        clinic.read("sessions/alice/one", "mia").status == 403
        and clinic.read("reports/one", "mia").status == 200
    )


def test_a_medic_at_her_cap_goes_on_to_the_next_person(clinic):
    clinic.open({"app": app(per="person", max_per_user=2)})
    assert [clinic.ask("app", f"/players/{name}", "mia").status for name in ["alice", "bob", "tom"]] == [
        200
    ] * 3
    assert sorted(row["label"] for row in clinic.ps()) == [["training:bob"], ["training:tom"]]


def test_allow_may_ask_what_she_is_to_the_person(clinic):
    clinic.open({"app": app(allow=["relation:trainer"])})
    asked = [("tom", "/players/alice"), ("tom", "/"), ("mia", "/players/alice")]
    first, *others = (clinic.ask("app", path, user) for user, path in asked)
    assert [it.status for it in others] == [403, 403]
    clinic.run("user", "set", "bob", "--level", "public")
    assert clinic.ask("app", "/players/alice", "tom").instance == first.instance


def test_no_header_has_gunicorn_route_by_another_path(clinic):
    command = [Path(sys.executable).with_name("gunicorn"), "--bind", "127.0.0.1:{port}", "with_flask:app"]
    clinic.open({"app": app() | {"command": command}})
    assert clinic.ask("app", "/players/alice").text == "about alice"
    for path, headers in [("/x/players/bob", {"SCRIPT_NAME": "/x"}), ("/x", {"PATH_INFO": "/players/bob"})]:
        assert clinic.ask("app", path, headers=headers).status == 404


SEVERAL = [
    {"path": "/teams/*/players/{person}", "category": "training"},
    {"path": "/charts/{alias}", "category": "medical"},
]


@pytest.mark.both_databases
def test_several_patterns_name_a_person_by_name_or_by_alias(clinic):
    clinic.open({"app": probe(about=SEVERAL, purpose="care")})
    clinic.run("user", "set", "alice", "--alias", "P-1001")
    clinic.run("user", "import", "-", "--replace", stdin="name,alias\nbob,P-1002\n")
    assert "another user" in clinic.run("user", "set", "bob", "--alias", "p-1001", status=2).stderr
    for alias, cause in [("2024/123", "segment"), ("1.23457E+11", "spreadsheet")]:
        assert cause in clinic.run("user", "set", "bob", "--alias", alias, status=2).stderr
    paths = [
        "/teams/a/players/alice",
        "/teams/b/players/P-1001",
        "/charts/p-1001",
        "/charts/P-1002",
        "/charts/alice",
    ]
    assert [clinic.ask("app", path).status for path in paths] == [200, 200, 200, 403, 403]
    assert clinic.label() == ["medical:alice", "training:alice"]
    assert clinic.ask("app", "/charts/P-1002", "mia").status == 200
    assert [row["tags"] for row in clinic.trail("bob", event="read", user="mia")] == [["medical:bob"]]
    clinic.run("user", "set", "alice", "--no-aliases")
    assert clinic.ask("app", "/charts/P-1001").status == 403


@pytest.mark.both_relays
def test_a_path_of_a_backend_is_checked_and_on_record(clinic):
    port = free_port()
    with running([sys.executable, "probe.py"], port, cwd=clinic.folder / "apps", env={"PORT": str(port)}):
        backends = [{"address": f"127.0.0.1:{port}", "level": "confidential"}]
        clinic.open({"app": {"backends": backends, "about": ABOUT, "purpose": "care"}})
        over, names = clinic.connect("app"), ["alice", "bob", "alice"]
        assert [clinic.ask("app", f"/players/{name}", "tom", over=over).status for name in names] == [
            200,
            403,
            200,
        ]
        assert [each["path"] for each in clinic.ask("app", "/seen", "tom").json] == ["/players/alice"] * 2
    assert clinic.trail("alice", event="read", user="tom") and not clinic.trail("bob", event="read")
