"""Passwords, sessions, tokens, and taking them away."""

import base64
import os
import time
from urllib.parse import quote, unquote, urlencode

import pytest
from harness import NAVIGATE, PASSWORD, UPGRADE, Jar, alive, closes, hello, probe, until

pytestmark = pytest.mark.both_relays
STREAMS = [("/socket", UPGRADE), ("/events", {}), ("/download?mib=9999&pause=0.05", {})]


def open_streams(ppce, user=None, headers=None, app="app"):
    return [ppce.stream(app, path, user, {**more, **(headers or {})}) for path, more in STREAMS]


def all_close(streams):
    deadline = time.monotonic() + 1
    return all(closes(stream, max(deadline - time.monotonic(), 0.05)) for stream in streams)


def still_open(streams):
    streams[0].sendall(b"ping")
    return streams[0].recv(4) == b"ping" and not closes(streams[1], 0.3)


def post_login(ppce, name, password, headers=None):
    kind = {"Content-Type": "application/x-www-form-urlencoded", **(headers or {})}
    return ppce.ask(None, "/login", None, "POST", urlencode({"name": name, "password": password}), kind)


def test_without_a_credential_a_page_goes_to_sign_in_and_all_else_gets_401(ppce):
    ppce.serve({"app": hello()})
    page = ppce.ask("app", "/a?b=c", None, headers=NAVIGATE)
    assert page.status == 303 and page.headers["Location"].startswith(ppce.url(None, "/login?"))
    assert ppce.ask("app", user=None).status == 401
    assert ppce.ask("app", user=None, method="POST", headers=NAVIGATE).status == 401
    assert (
        ppce.ask("app", user=None, headers={"Authorization": "Bearer ppce_wrong", **NAVIGATE}).status == 401
    )
    assert ppce.ask("other").status == 404
    assert ppce.ps() == []


def test_signing_in_returns_to_the_address_that_was_asked_for(ppce):
    ppce.serve({"app": probe()})
    jar = Jar(ppce)
    jar.go(ppce.url("app", "/deep/path?a=1&b=%26"))
    answer = jar.go(jar.url, {"name": "alice", "password": PASSWORD})
    assert (answer.json["path"], answer.received("X-Ppce-User")) == ("/deep/path?a=1&b=%26", ["alice"])


def test_signing_in_never_leads_to_another_site(ppce):
    ppce.serve({"app": hello()})
    jar = Jar(ppce).sign_in("alice")
    for query, expected in [
        ("app=evil.example&next=/", "/"),
        ("app=app.localhost&next=@evil.example", ppce.url("app")),
    ]:
        assert jar.step(ppce.url(None, f"/login?{query}")).headers["Location"] == expected


@pytest.mark.both_databases
def test_a_cookie_holds_on_its_own_origin_only(ppce):
    ppce.serve({"app": hello(), "other": hello()})
    jar = Jar(ppce).sign_in("alice", "app")
    assert ppce.ask("app", user=None, headers=jar.cookie("app")).status == 200
    assert ppce.ask("other", user=None, headers=jar.cookie("app")).status == 401
    assert ppce.ask(None, "/api/v1/me", None, headers=jar.cookie("app")).status == 401
    assert ppce.ask("app", user=None, headers=jar.cookie(None)).status == 401


def test_another_origin_cannot_use_the_cookie(ppce):
    ppce.serve({"app": probe()})
    jar = Jar(ppce).sign_in("alice", "app")
    own, other = ppce.url("app", ""), ppce.url("other", "")
    for status, method, headers in [
        (200, "POST", {"Origin": own}),
        (200, "POST", {"Origin": "null", "Sec-Fetch-Site": "same-origin"}),
        (200, "GET", {**NAVIGATE, "Sec-Fetch-Site": "cross-site"}),
        (403, "POST", {"Origin": other}),
        (403, "POST", {"Origin": "http://app.localhost:1"}),
        (403, "POST", {"Origin": "null"}),
        (403, "POST", {**NAVIGATE, "Sec-Fetch-Site": "same-site"}),
        (403, "GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Mode": "no-cors"}),
        (403, "GET", {**NAVIGATE, "Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}),
        (403, "GET", {"Referer": other + "/page"}),
        (403, "GET", {**UPGRADE, "Origin": other}),
    ]:
        assert (
            ppce.ask("app", "/", None, method, headers={**jar.cookie("app"), **headers}).status == status
        ), headers
    assert ppce.ask("app", method="POST", headers={"Origin": other}).status == 200
    assert ppce.ask(None, "/logout", None, "POST", headers={**jar.cookie(None), "Origin": own}).status == 403
    assert post_login(ppce, "alice", PASSWORD, {"Origin": own}).status == 403


@pytest.mark.both_databases
def test_a_pass_works_once_and_only_in_the_browser_that_asked(ppce):
    ppce.serve({"app": probe()})
    mallory, victim = Jar(ppce).sign_in("bob"), Jar(ppce)
    victim.go(ppce.url("app"))

    def new_pass():
        return mallory.step(mallory.step(ppce.url("app")).headers["Location"]).headers["Location"]

    victim.step(new_pass())
    assert "ppce_session" not in victim.cookie("app")["Cookie"]
    url = new_pass()
    assert mallory.go(url).received("X-Ppce-User") == ["bob"]
    assert mallory.step(url).status == 400


def test_a_planted_cookie_does_not_change_who_she_is(ppce):
    ppce.serve({"app": probe()})
    hers, his = (Jar(ppce).sign_in(name, "app").cookie("app")["Cookie"] for name in ["alice", "bob"])
    assert ppce.ask("app", user=None, headers={"Cookie": f"{his}; {hers}"}).status == 400
    junk = ppce.ask("app", user=None, headers={"Cookie": f"ppce_session=junk; {hers}"})
    assert junk.received("X-Ppce-User") == ["alice"]


def test_guessing_is_throttled_and_says_nothing_of_who_exists(ppce):
    ppce.serve({})
    for name in ["alice", "nobody"]:
        answers = [post_login(ppce, name, "wrong") for _ in range(6)]
        assert [answer.status for answer in answers] == [401] * 5 + [429]
        assert int(answers[-1].headers["Retry-After"]) > 0
    assert post_login(ppce, "ALICE", PASSWORD).status == 429
    assert post_login(ppce, "bob", PASSWORD).status == 303


def test_a_name_stays_text_in_pages(ppce):
    ppce.serve({})
    name = '"><script>alert(1)</script>'
    ppce.add_user(name)
    for page in [post_login(ppce, name, "wrong").text, Jar(ppce).sign_in(name).go(ppce.url(None)).text]:
        assert "alert(1)" in page and "<script>" not in page


@pytest.mark.one_machine
def test_secrets_are_stored_hashed_and_for_the_owner_only(ppce):
    ppce.serve({"app": hello()})
    cookie = Jar(ppce).sign_in("alice", "app").cookies[ppce.host("app")]["ppce_session"]
    state = ppce.folder / "state"
    stored = b"".join(path.read_bytes() for path in state.glob("ppce.db*"))
    assert b"$argon2id$" in stored
    assert not [
        secret for secret in [PASSWORD, cookie, ppce.tokens["alice"][5:]] if secret.encode() in stored
    ]
    assert [os.stat(path).st_mode & 0o077 for path in [state, state / "ppce.db", state / "run"]] == [0] * 3


def test_a_token_is_taken_as_a_basic_password_and_hidden_from_the_app(ppce):
    ppce.serve({"app": probe()})
    basic = base64.b64encode(f"anything:{ppce.tokens['bob']}".encode()).decode()
    answer = ppce.ask("app", user=None, headers={"Authorization": f"Basic {basic}"})
    assert (answer.received("X-Ppce-User"), answer.received("Authorization")) == (["bob"], [])
    assert ppce.ask("app").received("Authorization") == []
    own = {**Jar(ppce).sign_in("bob", "app").cookie("app"), "Authorization": "token the-apps-own"}
    assert ppce.ask("app", user=None, headers=own).received("Authorization") == ["token the-apps-own"]


@pytest.mark.both_databases
def test_logout_closes_open_streams_of_that_session_only(ppce):
    ppce.serve({"app": probe()})
    here, elsewhere = (Jar(ppce).sign_in("alice", "app") for _ in range(2))
    doomed, others = (open_streams(ppce, headers=jar.cookie("app")) for jar in [here, elsewhere])
    here.go(ppce.url(None, "/logout"), {})
    assert all_close(doomed) and still_open(others)
    assert ppce.ask("app", user=None, headers=here.cookie("app")).status == 401


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ("user set carol --level internal", 403),
        ("user set carol --no-roles", 403),
        ("user remove carol", 401),
        ("token revoke", 401),
    ],
)
def test_losing_a_right_closes_her_streams(ppce, change, status):
    ppce.serve({"app": probe(label=["secret"], allow=["role:medic"])})
    for name in ["carol", "dave"]:
        ppce.add_user(name, "--level", "secret", "--role", "medic")
    doomed, others = open_streams(ppce, "carol"), open_streams(ppce, "dave")
    [instance] = ppce.ps(user="carol")
    assert instance["label"] == ["confidential", "internal", "secret"]
    ppce.run(*change.split(), *[ppce.tokens["carol"]] * change.startswith("token"))
    assert ppce.ask("app", user="carol").status == status
    assert all_close(doomed) and still_open(others)
    if change.startswith("user"):
        until(lambda: not alive(instance["pid"]), 1)


def test_a_lowered_user_leaves_her_old_class(ppce):
    ppce.serve({"app": probe(per="class")})
    for name in ["carol", "dave"]:
        ppce.add_user(name, "--level", "secret")
    high, low = ppce.ask("app", user="carol").instance, ppce.ask("app").instance
    assert ppce.ask("app", user="dave").instance == high != low
    doomed, others = open_streams(ppce, "carol"), open_streams(ppce, "dave")
    ppce.run("user", "set", "carol", "--level", "public")
    assert all_close(doomed) and still_open(others)
    assert ppce.ask("app", user="carol").instance == low


def test_a_change_of_policy_closes_streams(ppce):
    ppce.serve({"app": probe(label=["board"])}, compartments={"board": {"read": ["user:Alice", "user:bob"]}})
    doomed, others = open_streams(ppce, "alice"), open_streams(ppce, "bob")
    ppce.configure({"app": probe(label=["board"])}, compartments={"board": {"read": ["user:bob"]}})
    ppce.run("reload")
    assert all_close(doomed) and still_open(others)
    assert [row["user"] for row in ppce.ps()] == ["bob"]


@pytest.mark.both_databases
def test_a_revocation_that_the_server_is_not_told_of_is_noticed(ppce):
    ppce.serve({"app": probe()})
    doomed = open_streams(ppce, "alice")
    ppce.sql("DELETE FROM tokens")
    assert all_close(doomed)


@pytest.mark.both_databases
def test_a_failing_store_lets_nobody_in(ppce):
    ppce.serve({"app": probe()})
    doomed = open_streams(ppce, "alice")
    ppce.sql("DROP TABLE revision; DROP TABLE tokens")
    assert all_close(doomed) and ppce.ask("app").status == 503


def test_a_session_that_expires_closes_its_streams(ppce):
    ppce.serve({"app": probe(spares=1)}, session="4s")
    jar = Jar(ppce).sign_in("alice", "app")
    assert closes(ppce.stream("app", "/socket", None, {**UPGRADE, **jar.cookie("app")}), 5)
    assert ppce.ask("app", user=None, headers=jar.cookie("app")).status == 401


def test_any_printable_name_works(ppce):
    ppce.serve({"app": probe(home=True, user_header="X-Remote-User")})
    names = ["Bjørn Ås", "DOMAIN\\ola", "a.b+c@x.no", "李", "../x", "%2E%2E%2Fx", "n" * 255]
    for name in names:
        ppce.add_user(name)
        answer = Jar(ppce).sign_in(name, "app").go(ppce.url("app"))
        assert answer.received("X-Ppce-User") == [quote(name, safe="@")]
        assert unquote(answer.received("X-Remote-User")[0]) == name
        assert unquote(answer.received("X-Ppce-User")[0]) == name
        [row] = ppce.ps(user=name)
        ppce.run("stop", row["id"])
    assert ppce.ps() == [] and set(names) < {row["name"] for row in ppce.listing("user", "list")}
    assert len(list((ppce.folder / "state/homes/app").iterdir())) == len(names)
    for name in ["a\nb", "a\x1b[2J", "a\u202eb", "alice\u200b", " ", "n" * 256]:
        ppce.run("user", "add", name, status=2)
    assert "letter case" in ppce.run("user", "add", "BJØRN ÅS", status=1).stderr
    assert Jar(ppce).sign_in("bjørn a\u030as", "app").go(ppce.url("app")).status == 200


@pytest.mark.both_databases
def test_a_reused_name_inherits_no_instance_or_home(ppce):
    ppce.serve({"app": probe(home=True)})
    ppce.inside("open(os.environ['HOME'] + '/diary', 'w').close()")
    ppce.run("user", "remove", "alice")
    ppce.add_user("alice")
    assert ppce.inside("result = os.listdir(os.environ['HOME'])") == []


def test_visitors_get_a_fresh_instance_each_and_can_sign_in(ppce):
    ppce.serve({"app": hello(allow=["anyone"]), "shared": hello(allow=["anyone"], per="class")})
    assert [ppce.ask("app", user=None).text for _ in range(2)] == ["hello 1"] * 2
    assert [ppce.ask("shared", user=user).text for user in [None, None, "alice"]] == [
        "hello 1",
        "hello 2",
        "hello 1",
    ]
    jar = Jar(ppce).sign_in("alice")
    assert [jar.go(ppce.url("app", path)).text for path in ["/.ppce/login", "/"]] == ["hello 1", "hello 2"]
    jar.go(ppce.url(None, "/logout"), {})
    assert jar.go(ppce.url("app")).text == "hello 1"
