"""The paths under `static` are fetched once, from an instance that has no user."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest
from clinic import READS
from harness import copied, hello, probe, until

pytestmark = pytest.mark.both_relays
STATIC = {"static": ["/static/", "/favicon.ico"]}
HANDLERS = """
import __main__, gzip, os
def on_js(it):
    it.pairs += [("header", line) for line in ['ETag: "v1"', "Last-Modified: Mon, 01 Jan 2024 00:00:00 GMT", "Set-Cookie: id=1"]]
    if "gzip" in it.headers["Accept-Encoding"]:
        it.pairs.append(("header", "Content-Encoding: gzip"))
        return it.answer(gzip.compress(b"code"))
    it.answer(b"code")
def on_own(it):
    user = it.headers["X-Ppce-User"]
    it.answer(user.encode()) if user else it.send_error(int(it.path.split("/")[2]))
def on_crash(it):
    it.query.update({} if it.headers["X-Ppce-User"] else {"die": 1})
    it.on_unframed()
def on_large(it):
    it.answer(bytes(int(it.path.split("/")[2])))
def on_file(it):
    it.answer(open("file", "rb").read())
for name in ["js", "own", "crash", "large", "file"]:
    setattr(__main__.Handler, "on_" + name, globals()["on_" + name])
"""


def app(**settings):
    return copied(HANDLERS, **STATIC | {"per": "request"} | settings)


def test_each_path_is_fetched_once_from_an_instance_of_its_own_that_learns_nothing_of_the_user(ppce):
    ppce.serve({"app": app(user_header="X-User")})
    secrets = {"Cookie": "own=secret", "Referer": "http://secret", "User-Agent": "secret"}

    def ask(user):
        return ppce.ask("app", f"/static/a?secret={user}", user, headers=secrets)

    with ThreadPoolExecutor(8) as pool:
        first, *others = pool.map(ask, ["alice", "bob"] * 8)
    assert {(it.instance, it.text) for it in others} == {(first.instance, first.text)}
    assert first.json["path"] == "/static/a" and not any(
        it in first.text for it in ["secret", "alice", "bob"]
    )
    assert "private" in first.headers["Cache-Control"]
    assert (
        len({first.instance, *(ppce.ask("app", it).instance for it in ["/static/b", "/favicon.ico"] * 2)})
        == 3
    )
    assert {it["path"] for it in ppce.ask("app", "/static/seen").json} == {"/"}


def test_other_paths_and_methods_reach_the_users_own_instance(ppce):
    ppce.serve({"app": app()})
    answers = [ppce.ask("app", it) for it in ["/static", "/staticx/a", "/favicon.ico/a", "/static/%2e%2e/a"]]
    answers += [
        ppce.ask("app", "/static/a", method="POST"),
        ppce.ask("app", "/static/a", headers={"Range": "bytes=0-"}),
    ]
    assert [it.received("X-Ppce-User") for it in answers] == [["alice"]] * 6


def test_a_cached_asset_is_served_only_after_admission(clinic):
    clinic.open({"app": app(allow=["role:medic"])})
    assert [clinic.ask("app", "/static/a", it).status for it in ["mia", "alice", None]] == [200, 403, 401]
    assert len(clinic.entries(event="refused", user="alice")) == 1
    clinic.run("user", "set", "mia", "--no-roles")
    assert clinic.ask("app", "/static/a", "mia").status == 403


def test_the_instance_can_read_no_data(clinic):
    clinic.open({"app": app(**READS)})
    assert clinic.api("/data/sessions/alice/one", under="/static").text == "secret of sessions/alice"
    assert clinic.api("/data/sessions/alice/one", "bob", under="/static").status == 403


def test_compression_validators_and_head_work_and_no_cookie_is_shared(ppce):
    ppce.serve({"app": app()})
    plain, packed = (
        ppce.ask("app", "/static/js", headers={"Accept-Encoding": it}) for it in ["br", "br, gzip"]
    )
    assert plain.body == gzip.decompress(packed.body) == b"code" and "Set-Cookie" not in plain.headers
    head = ppce.ask("app", "/static/js", method="HEAD")
    assert (head.body, head.headers["Content-Length"], head.instance) == (b"", "4", plain.instance)
    time = {"If-Modified-Since": plain.headers["Last-Modified"]}
    conditions = [{"If-None-Match": '"v0", "v1"'}, time, {"If-None-Match": '"v0"', **time}]
    assert [ppce.ask("app", "/static/js", headers=it).status for it in conditions] == [304, 304, 200]


def test_what_cannot_be_shared_comes_from_the_users_own_instance(ppce):
    ppce.serve({"app": app()})
    for status in [302, 403, 404, 500]:
        assert [ppce.ask("app", f"/static/{status}/own", it).text for it in ["alice", "bob"]] == [
            "alice",
            "bob",
        ]
    for path, count in [
        (f"/static/{8 << 20}/large", 1),
        (f"/static/{(8 << 20) + 1}/large", 2),
        ("/static/crash", 2),
    ]:
        assert len({ppce.ask("app", path).instance for _ in range(2)}) == count, path


def test_the_cache_is_bounded(ppce):
    ppce.serve({"app": app()})
    rounds = [
        {ppce.ask("app", f"/static/{8_000_000 + it}/large").instance for it in range(10)} for _ in range(2)
    ]
    assert 0 < len(rounds[0] & rounds[1]) <= 8


@pytest.mark.parametrize("command", [["reload"], ["restart", "app"]], ids=str)
@pytest.mark.parametrize(
    "settings", [{}, {"per": "user", "home": True, "clone": False}], ids=["copies", "homes"]
)
def test_a_new_version_of_a_file_is_served_after_a_reload_or_a_restart(ppce, command, settings):
    (file := ppce.folder / "apps/file").write_text("old")
    assert ppce.serve({"app": app(**settings)}).ask("app", "/static/file").text == "old"
    file.write_text("new")
    assert ppce.ask("app", "/static/file", "bob").text == "old"
    ppce.run(*command)
    assert ppce.ask("app", "/static/file").text == "new"


def test_a_spare_from_before_a_reload_does_not_bring_the_old_file_back(ppce):
    (file := ppce.folder / "apps/file").write_text("old")
    setup = (
        HANDLERS + "kept = open('file', 'rb').read(); __main__.Handler.on_file = lambda it: it.answer(kept)"
    )
    ppce.serve({"app": copied(setup, **STATIC, per="request", clone=False, spares=2)})
    until(lambda: len(ppce.ps(state="spare")) == 2)
    assert ppce.ask("app", "/static/file").text == "old"
    file.write_text("new")
    ppce.run("reload")
    assert ppce.ask("app", "/static/file").text == "new"


@pytest.mark.parametrize("strip_path", [True, False])
def test_the_paths_are_relative_to_the_apps_own(ppce, strip_path):
    ppce.serve({"app": app(path="/sub", strip_path=strip_path), "small": hello(per="request", **STATIC)})
    for name, path in [("app", "/sub/static/a"), ("small", "/static/a")]:
        assert ppce.ask(name, path).instance == ppce.ask(name, path, "bob").instance


@pytest.mark.parametrize(
    "paths, said",
    [
        (["static/"], "start it with /"),
        (["/static/*"], "a directory such as"),
        (["/"], "no page"),
        (["/a/../b/"], "not a plain path"),
    ],
)
def test_a_bad_path_is_refused(ppce, paths, said):
    ppce.configure({"app": probe(static=paths)})
    assert said in ppce.run("check", status=2).stderr
