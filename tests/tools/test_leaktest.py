"""`ppce leaktest`."""

import json
import sys

import pytest
from clinic import ABOUT, READS
from harness import TALK, need_fuse, probe


def keeper(keep="", show="", **settings):
    return {
        "command": ["/usr/bin/python3", "keeper.py"],
        "dir": "apps",
        "env": {"KEEP": keep, "SHOW": show},
        **settings,
    }


def report(ppce, app, *flags, status=0):
    ppce.configure({"app": app})
    [result] = json.loads(ppce.run("leaktest", "app", "--json", *flags, status=status).stdout)
    return result


def found(run):
    return [run["in_answers"], run["in_memory"], run["in_files"]]


def test_it_catches_the_leaky_example_when_shared_and_passes_it_as_configured(either):
    result = report(either, {"unikernel": "builtin:leaky", "per": "request"})
    assert result["result"] == "pass" and result["configured"]["memory_bytes"] > 0
    assert [found(result["shared"]), found(result["configured"])] == [[["GET /"], True, []], [[], False, []]]
    text = either.run("leaktest", "app").stdout
    assert "**Passed.**" in text and "| **found**: `GET /` | not found in 4 answers |" in text
    assert not (either.folder / "state").exists()


def test_it_searches_a_writable_directory(unprivileged):
    result = report(unprivileged, keeper("dir", writable=True))
    assert [path.rsplit("/", 2)[1:] for path in result["shared"]["in_files"]] == [["apps", "kept"]]


def test_it_fails_an_app_that_is_configured_to_be_shared(unprivileged):
    result = report(unprivileged, {"unikernel": "builtin:leaky", "per": "class"}, status=1)
    assert result["result"] == "leak" and result["configured"]["in_answers"] == ["GET /"]
    assert "**Failed.**" in unprivileged.run("leaktest", "app", status=1).stdout


@pytest.mark.parametrize(
    "settings", [{"clone": True, "per": "request"}, {"clone": True}, {"home": True}], ids=str
)
def test_it_finds_what_is_kept_though_never_shown(unprivileged, settings):
    steps = ["--path", "post /notes text={marker}", "--path", "/{user}"]
    result = report(unprivileged, keeper("global tmp shared", **settings), *steps)
    assert [found(result["shared"]), found(result["configured"])] == [
        [[], True, ["/tmp/kept"]],
        [[], False, []],
    ]
    assert result["steps"] == ["POST /notes text={marker}", "GET /{user}"]
    assert result["configured"]["instances"] == (7 if "per" in settings else 1)


@pytest.mark.parametrize("order", [1, -1])
def test_it_finds_a_leak_through_a_service_that_keeps_only_the_last_word(clinic, echo, order):
    setup = f"""{TALK}
import __main__
__main__.Handler.on_draft = lambda it: it.answer(talk(dial(7000), b"".join(it.pieces()).decode() or "?").encode())
"""
    echo.answer = lambda _: echo.heard.replace(b"?", b"")[-18:] or b"none"
    services = {"echo": {"address": echo.address, "port": 7000, "label": ["internal"]}}
    clinic.write({"app": probe(uses=["echo"], env={"SETUP": f"import socket{setup}"})}, services=services)
    steps = ["--path=POST /draft {marker}", "--path=/draft"][::order]
    text = clinic.run("leaktest", "app", *steps, status=1).stdout
    assert "**Failed.**" in text and "**found**: `GET /draft` |\n" in text and "uses the service echo" in text


@pytest.mark.parametrize("per", ["request", "user"])
def test_clocks_keys_counts_and_growing_pages_are_no_repeated_random_values(unprivileged, per):
    app = keeper("global", "global random letters clock key count", clone=True, per=per)
    random = report(unprivileged, app)["random"]
    assert random["compared"] >= 3 and [random["repeated"], random["from_the_start"]] == [[], ["GET /"]]


@pytest.mark.parametrize("show, per", [("random key", "request"), ("letters", "user"), ("seeded", "user")])
def test_it_finds_repeated_random_values(unprivileged, show, per):
    app = keeper(show=show, per=per, clone=show != "seeded", accept_repeated_random=True)
    result = report(unprivileged, app | {"command": ["/usr/bin/python3", "-S", "keeper.py"]}, status=1)
    assert result["result"] == "leak" and result["random"]["repeated"][0].startswith("GET /: ")


def test_it_works_under_the_policy_beside_a_running_server_and_touches_no_real_data(clinic):
    app = probe(allow=["role:medic"], label=["tactics"], about=ABOUT, per="person", calls=["chart"], **READS)
    clinic.open({"app": app | {"per": "user"}, "chart": probe(), "other": probe(command=["no-such-program"])})
    before = clinic.listing("audit", "list")
    steps = ["/players/{user}", "/relay/data/injuries/", "/relay/call/chart/"]
    [result] = clinic.listing("leaktest", "app", *(f"--path={step}" for step in steps))
    # As a medic he may list her name, which is no leak.
    assert result["result"] == "pass" and result["configured"]["instances"] == 2
    assert clinic.listing("audit", "list") == before and clinic.ps() == []


def test_a_test_that_could_not_run_is_no_pass(ppce):
    result = report(ppce, keeper(), "--path", "/missing", status=1)
    assert result["result"] == "incomplete"
    assert result["configured"]["problems"] == ["GET /missing was answered with status 404"]
    assert report(ppce, keeper(), "--path", "/moved", status=1)["result"] == "incomplete"
    assert report(ppce, {"command": ["false"]}, status=1)["result"] == "incomplete"
    assert 'did you mean "app"' in ppce.run("leaktest", "apq", status=2).stderr
    assert '"POST /path BODY"' in ppce.run("leaktest", "app", "--path", "notes", status=2).stderr
    ppce.configure({"app": {"command": ["no-such-program"]}})
    assert "no-such-program" in ppce.run("leaktest", "app", status=2).stderr


def test_it_searches_an_app_with_files(clinic):
    need_fuse()
    setup = """
import __main__, os
def on_note(it):
    os.listdir("/data")
    notes.append(b"".join(it.pieces()))
    it.answer(b"{}")
notes, __main__.Handler.on_note = [], on_note
"""
    clinic.write({"app": probe(files=True, env={"SETUP": setup}, **READS)})
    [result] = clinic.listing("leaktest", "app", "--path=POST /note {marker}")
    assert result["result"] == "pass" and result["configured"]["memory_bytes"] < 100 << 20


def test_it_sends_csrf_tokens(ppce):
    app = {"command": [sys.executable, "with_django.py", "runserver", "--noreload", "{port}"], "dir": "apps"}
    assert report(ppce, app, "--path=POST /note text={marker}")["result"] == "pass"


def test_it_does_not_pass_what_it_cannot_see_into(clinic, echo):
    services = {"db": {"address": echo.address, "port": 7000, "label": []}}
    clinic.write({"app": keeper("global", calls=["inner"]), "inner": probe(uses=["db"])}, services=services)
    text = clinic.run("leaktest", "app", status=1).stdout
    assert "Passed" not in text and "cannot see into its services" in text and "the service db" in text


@pytest.mark.parametrize(
    "app",
    [keeper("global tmp shared", "random", clone=True), {"unikernel": "builtin:leaky"}],
    ids=["copy", "unikernel"],
)
def test_it_searches_the_rewound_instances(unprivileged, app):
    result = report(unprivileged, {**app, "per": "request", "rewind": True})
    assert result["result"] == "pass" and result["shared"]["in_memory"]
    assert result["rewind"]["rewound"] >= 2 and result["rewind"]["searches"] >= 2
    assert "After the requests, the marker was not found in" in unprivileged.run("leaktest", "app").stdout


def test_a_cached_file_does_not_make_it_incomplete(unprivileged):
    app = keeper("global", clone=True, per="request", rewind=True, static=["/static/"])
    assert report(unprivileged, app, "--path", "/?m={marker}", "--path", "/static/a.js")["result"] == "pass"
