"""Single sign-on, against the npm package oidc-provider and against a provider that is wrong."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import IncompleteRead
from urllib.parse import parse_qs, urlsplit

import pytest
from harness import PASSWORD, UPGRADE, Jar, closes, hello, probe, until
from playwright.sync_api import expect
from providers import AUDIENCE, Forger, new_key

CAROL = {"preferred_username": "carol", "groups": ["staff"]}
MAPPING = {
    "levels": {"internal": ["groups=staff"], "secret": ["realm.roles=chief"]},
    "roles": {"medic": ["groups=medics"], "admin": ["realm.roles=chief"]},
    "relations": {"trainer": "trains"},
}


def serve(ppce, provider, oidc=None, apps=None, **top):
    ppce.serve(apps or {"app": probe()}, oidc=provider.settings(ppce, **(oidc or {})), **top)
    provider.steer(back=ppce.url(None, ""), accounts={"1": CAROL}, next="1")


def enter(ppce):
    jar = Jar(ppce)
    answer = jar.go(ppce.url("app"))
    assert answer.status == 200, answer.text
    return jar


def ask(ppce, jar):
    return ppce.ask("app", user=None, headers=jar.cookie("app"))


def until_asked(ppce, jar, is_awaited):
    """The change that is awaited cuts a request that is under way."""

    def has_come():
        with suppress(ConnectionResetError, IncompleteRead):
            return is_awaited(ask(ppce, jar))

    until(has_come)


def bearer(ppce, token, **headers):
    return ppce.ask("app", user=None, headers={"Authorization": f"Bearer {token}", **headers})


def user(ppce, name):
    return next(row for row in ppce.listing("user", "list") if row["name"] == name)


@pytest.mark.both_relays
def test_she_signs_in_and_out_in_a_browser(ppce, provider, new_page):
    serve(ppce, provider, domain="ppce.localhost", tls={"self_signed": True})
    provider.steer(accounts={"1": CAROL, "2": {"preferred_username": "Bjørn"}})
    page = new_page()
    page.goto(ppce.url("app", "/page?a=1"))
    expect(page.get_by_role("heading")).to_have_text("carol")
    assert page.url == ppce.url("app", "/page?a=1")
    page.evaluate("localStorage.name = 'carol'")
    page.goto(ppce.url("app", "/.ppce/logout"))
    page.get_by_role("button", name="Sign out").click()
    page.get_by_role("button", name="Leave").click()
    expect(page.get_by_role("heading")).to_have_text("Signed out")
    provider.steer(next="2")
    page.goto(ppce.url("app", "/page"))
    expect(page.get_by_role("heading")).to_have_text("Bj%C3%B8rn")
    assert page.evaluate("localStorage.length") == 0


@pytest.mark.both_databases
def test_claims_give_levels_roles_and_relations_and_take_them_back(ppce, provider):
    serve(ppce, provider, MAPPING, {"app": probe(allow=["role:medic"])})
    claims = {
        **CAROL,
        "groups": ["staff", "medics"],
        "realm": {"roles": ["chief"]},
        "trains": ["Alice", "nobody"],
    }
    provider.steer(accounts={"1": claims}, life=2)
    jar = enter(ppce)
    assert user(ppce, "carol") == {
        "name": "carol",
        "level": "secret",
        "roles": ["admin", "medic"],
        "subject": "1",
        "disabled": False,
        "stored": 0,
        "aliases": [],
    }
    assert ppce.listing("relation", "list") == [{"user": "carol", "relation": "trainer", "person": "alice"}]
    ppce.run("user", "set", "carol", "--role", "medic", "--role", "local")
    stream = ppce.stream("app", "/socket", None, {**UPGRADE, **jar.cookie("app")})

    provider.steer(accounts={"1": {**CAROL, "trains": "bob"}})
    assert closes(stream, 10) and ask(ppce, jar).status == 403
    assert (user(ppce, "carol")["level"], user(ppce, "carol")["roles"]) == ("internal", ["local"])
    assert [row["person"] for row in ppce.listing("relation", "list")] == ["bob"]

    ppce.configure({"app": probe()}, oidc=provider.settings(ppce))
    ppce.run("reload")
    until(lambda: user(ppce, "carol")["level"] == "public")
    assert ppce.listing("relation", "list") == [] and ask(ppce, jar).status == 200
    assert "carol" not in ppce.log()


@pytest.mark.parametrize("prompt", [{}, {"prompt": "consent"}])
def test_a_provider_that_wants_consent_for_refresh_tokens_is_asked_for_it_or_warned_of(
    ppce, provider, prompt
):
    provider.steer(standard=True, life=2)
    serve(ppce, provider, {"scopes": ["profile", "offline_access"], **MAPPING, **prompt})
    jar, _ = enter(ppce), enter(ppce)
    assert ppce.log().count("gives no refresh token") == (0 if prompt else 1)
    if prompt:
        provider.steer(accounts={"1": {**CAROL, "groups": []}})
        until_asked(ppce, jar, lambda it: it.status == 200 and it.received("X-Ppce-Level") == ["public"])


def test_a_user_is_her_subject_and_not_her_name(ppce, provider):
    serve(ppce, provider)
    first = ask(ppce, enter(ppce)).instance
    provider.steer(
        accounts={"1": {"preferred_username": "renamed"}, "2": CAROL, "3": {"preferred_username": "ALICE"}}
    )
    again = ask(ppce, enter(ppce))
    assert (again.instance, again.received("X-Ppce-User")) == (first, ["carol"])
    for subject in ["2", "3"]:
        provider.steer(next=subject)
        refused = Jar(ppce).go(ppce.url("app"))
        assert refused.status == 403 and "another user has the name" in refused.text
    refusals = [row for row in ppce.listing("audit", "list") if row["event"] == "refused"]
    assert [(row["target"], row["reason"].split()[-1]) for row in refusals] == [
        ("2", "carol"),
        ("3", "ALICE"),
    ]
    assert "carol" in ppce.run("user", "set", "alice", "--subject", "1", status=2).stderr
    ppce.run("user", "set", "alice", "--subject", "3")
    jar = enter(ppce)
    assert ask(ppce, jar).received("X-Ppce-User") == ["alice"]
    ppce.run("user", "set", "alice", "--subject", "")
    assert ask(ppce, jar).status == 401


def test_linking_by_name_takes_only_a_verified_name_of_a_user_with_no_subject(ppce, provider):
    serve(ppce, provider, {"link_by_name": True, "name_claim": "email"})
    ppce.add_user("a@example.org")
    verified = {"email": "a@example.org", "email_verified": True}
    provider.steer(accounts={"1": {**verified, "email_verified": False}, "2": verified, "3": verified})
    assert ask(ppce, enter(ppce)).received("X-Ppce-User") == ["1"]
    provider.steer(next="2")
    assert ask(ppce, enter(ppce)).received("X-Ppce-User") == ["a@example.org"]
    provider.steer(next="3")
    assert Jar(ppce).go(ppce.url("app")).status == 403


def test_only_those_whom_allow_names_get_an_account_and_keep_their_sessions(ppce, provider):
    serve(ppce, provider, {"allow": ["groups=staff"]})
    provider.steer(life=2)
    jar = enter(ppce)
    provider.steer(
        accounts={"1": {"preferred_username": "carol"}, "2": {"preferred_username": "dave"}}, next="2"
    )
    assert Jar(ppce).go(ppce.url("app")).status == 403
    assert [row["name"] for row in ppce.listing("user", "list")] == ["alice", "bob", "carol"]
    until_asked(ppce, jar, lambda it: it.status == 401)
    provider.steer(next=None)
    refused = Jar(ppce).go(ppce.url("app"))
    assert refused.status == 403 and "access_denied" in refused.text


def test_passwords_work_beside_a_provider_only_if_the_settings_say_so(ppce, provider):
    serve(ppce, provider)
    assert Jar(ppce).step(ppce.url(None, "/login"), {"name": "alice", "password": PASSWORD}).status == 403
    ppce.configure({"app": probe()}, oidc=provider.settings(ppce, passwords=True))
    ppce.run("reload")
    Jar(ppce).sign_in("alice", "app")
    assert "/login/provider" in Jar(ppce).go(ppce.url(None)).text
    assert "carol" in Jar(ppce).go(ppce.url(None, "/login/provider")).text


def test_a_user_in_300_groups_has_a_small_cookie(ppce, provider):
    serve(ppce, provider, MAPPING)
    groups = [f"cn=group-{number:03},ou=departments,dc=example,dc=org" for number in range(299)] + ["medics"]
    provider.steer(accounts={"1": {**CAROL, "groups": groups}})
    jar = enter(ppce)
    assert ask(ppce, jar).received("X-Ppce-Roles") == ["medic"]
    assert all(len(jar.cookie(host)["Cookie"]) < 1024 for host in [None, "app"])


def test_ten_tabs_finish_in_reverse_after_200_abandoned_sign_ins(ppce, provider):
    serve(ppce, provider)
    jar = Jar(ppce)
    for number in range(200):
        jar.go(ppce.url("app", f"/left/{number}"), stop=provider.issuer)
    tabs = {
        f"/tab/{n}?x={n}": jar.go(ppce.url("app", f"/tab/{n}?x={n}"), stop="/login/callback?")
        for n in range(10)
    }
    assert all(len(jar.cookie(host)["Cookie"]) < 4096 for host in [None, "app"])
    cookies = []
    for path, callback in reversed(tabs.items()):
        assert jar.go(callback).json["path"] == path
        cookies.append(jar.cookie("app"))
    assert ppce.ask("app", user=None, headers=cookies[0]).status == 200


def test_an_address_from_another_browsers_sign_in_signs_nobody_in(ppce, provider):
    serve(ppce, provider)
    mallory, victim = Jar(ppce), Jar(ppce)
    callback = mallory.go(ppce.url("app", "/patient/7"), stop="/login/callback?")
    assert victim.step(callback).status == 400
    asked = victim.go(ppce.url("app"), stop=provider.issuer)
    assert victim.step(callback).status == 303 and "session" not in victim.cookie(None)["Cookie"]
    assert parse_qs(urlsplit(asked).query)["code_challenge_method"] == ["S256"]
    assert mallory.step(callback.replace("state=", "state=AAAA")).status == 400
    assert mallory.step(callback.replace("iss=http", "iss=https")).status == 502
    assert mallory.go(callback).status == 200


@pytest.mark.both_databases
def test_an_expiring_token_is_refreshed_once_and_a_refusal_ends_the_session(ppce, provider):
    serve(ppce, provider, {"grace": "1h"}, {"app": hello()})
    provider.steer(life=3)
    jar = enter(ppce)
    provider.steer(life=300)
    with ThreadPoolExecutor(50) as pool:
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            assert set(pool.map(lambda _: ask(ppce, jar).status, range(50))) == {200}
    assert until(lambda: provider.steer()["refreshes"]) == 1

    provider.steer(life=2)
    jar = enter(ppce)
    provider.steer(accounts={})
    until_asked(ppce, jar, lambda it: it.status == 401)
    assert [row["action"] for row in ppce.listing("audit", "list") if row["event"] == "sign_out"] == [
        "by the provider"
    ]


def test_a_session_outlasts_a_failing_provider_for_the_grace_period_only(ppce, provider):
    serve(ppce, provider, {"grace": "8s"})
    provider.steer(life=2)
    jar = enter(ppce)
    stream = ppce.stream("app", "/socket", None, {**UPGRADE, **jar.cookie("app")})
    refreshes = provider.steer(failing=503)["refreshes"]
    until(lambda: "answers 503" in ppce.log())
    assert ask(ppce, jar).status == 200
    provider.steer(failing=None)
    until(lambda: provider.steer()["refreshes"] > refreshes)
    provider.steer(failing=503)
    assert not closes(stream, 4) and closes(stream, 15) and ask(ppce, jar).status == 401
    assert Jar(ppce).go(ppce.url("app")).status == 503


def test_sessions_last_through_a_restart_and_end_with_their_provider(ppce, provider):
    serve(ppce, provider)
    cookie = enter(ppce).cookie("app")
    ppce.stop()
    ppce.start("serve")
    until(lambda: provider.steer()["refreshes"])
    assert ppce.ask("app", user=None, headers=cookie).status == 200
    ppce.configure({"app": probe()})
    ppce.run("reload")
    assert ppce.ask("app", user=None, headers=cookie).status == 401


@pytest.mark.both_relays
@pytest.mark.both_databases
def test_programs_bring_the_providers_access_tokens_and_keys_rotate(ppce, provider):
    serve(ppce, provider, {"audience": AUDIENCE, **MAPPING})
    provider.steer(accounts={"1": CAROL, "robot": {"groups": ["medics"]}})
    token, unseen = provider.access_token(), provider.access_token()
    # Its keys are new, and are fetched for an access token once in five seconds.
    until(lambda: bearer(ppce, token).status == 200)
    answer = bearer(ppce, token)
    assert [answer.received(it) for it in ["X-Ppce-User", "X-Ppce-Roles", "Authorization"]] == [
        ["robot"],
        ["medic"],
        [],
    ]
    assert bearer(ppce, token[:-6] + "AAAAAA").status == 401

    other = provider.access_token("https://other.example/")
    assert bearer(ppce, other).status == 401
    assert bearer(ppce, other, **enter(ppce).cookie("app")).received("Authorization") == [f"Bearer {other}"]

    provider.steer(key="ec", life=3)
    enter(ppce)
    assert bearer(ppce, unseen).status == 401
    stream = ppce.stream(
        "app", "/socket", None, {**UPGRADE, "Authorization": f"Bearer {provider.access_token()}"}
    )
    assert closes(stream, 6)


def test_an_old_token_does_not_bring_back_a_role(ppce):
    with Forger() as forger:
        ppce.serve(
            {"app": probe()}, oidc={"issuer": forger.url, "client_id": "ppce", "audience": "api", **MAPPING}
        )
        old = forger.token(aud="api", groups="medics", iat=int(time.time()) - 100)
        assert bearer(ppce, forger.token(aud=["other", "api"])).received("X-Ppce-Roles") == [""]
        assert bearer(ppce, old).received("X-Ppce-Roles") == [""]
        assert bearer(ppce, forger.token()).status == 401
        for marks in [{"typ": "ID"}, {"token_use": "id"}, {"nonce": "x"}, {"iat": None}]:
            assert bearer(ppce, forger.token(aud="api", **marks)).status == 401, marks


def test_a_refresh_keeps_no_claim_that_is_gone_and_no_other_subject(ppce):
    with Forger() as forger:
        ppce.serve({"app": probe()}, oidc={"issuer": forger.url, "client_id": "ppce", **MAPPING})
        short = {"refresh_token": "r", "expires_in": 2}
        forger.claims, forger.pages = {"groups": ["medics"]}, {"token": short}
        jar = enter(ppce)
        assert ask(ppce, jar).received("X-Ppce-Roles") == ["medic"]
        forger.pages = {"token": {**short, "id_token": None}}
        until_asked(ppce, jar, lambda it: it.received("X-Ppce-Roles") == [""])
        forger.claims, forger.pages = (
            {"sub": "2", "preferred_username": "eve"},
            {"token": short, "me": {"sub": "2"}},
        )
        until_asked(ppce, jar, lambda it: it.status == 401)


def test_new_settings_end_a_session_that_cannot_be_refreshed(ppce):
    with Forger() as forger:
        oidc = {"issuer": forger.url, "client_id": "ppce"}
        jar = enter(ppce.serve({"app": probe()}, oidc=oidc))
        ppce.run("reload")
        assert ask(ppce, jar).status == 200
        ppce.configure({"app": probe()}, oidc={**oidc, "allow": ["groups=staff"]})
        ppce.run("reload")
        assert ask(ppce, jar).status == 401


def test_a_provider_that_is_wrong_lets_nobody_in(ppce):
    with Forger() as forger:
        ppce.serve({"app": probe()}, oidc={"issuer": forger.url, "client_id": "ppce", "audience": "api"})
        for change, logged in [
            ({"claims": {"nonce": "other"}}, "from another sign-in"),
            ({"claims": {"aud": "other"}}, "for another client"),
            ({"claims": {"aud": ["ppce", "other"], "azp": "other"}}, "for another client"),
            ({"claims": {"iss": "https://other.example"}}, "from another issuer"),
            ({"claims": {"exp": int(time.time()) - 5}}, "has expired"),
            ({"claims": {"nbf": int(time.time()) + 600}}, "two clocks"),
            ({"signer": new_key()}, "not signed by any"),
            ({"signer": Forger.SHARED}, "not signed by any"),
            ({"signer": None}, "not a signed JWT"),
            ({"pages": {"me": {"sub": "2"}}}, "about somebody else"),
            ({"pages": {"token": {"id_token": None}}}, "no ID token"),
            ({"pages": {"token": (200, b"<html>")}}, "JSON of its tokens"),
            ({"pages": {"token": (401, {"error": "invalid_client"})}}, "client_secret_file"),
        ]:
            vars(forger).update({"claims": {}, "pages": {}, "signer": forger.key} | change)
            before = len(ppce.log())
            assert Jar(ppce).go(ppce.url("app")).status == 502, change
            assert logged in ppce.log()[before:]
            if "signer" in change:
                assert bearer(ppce, forger.token(aud="api")).status == 401
        assert len(ppce.listing("user", "list")) == 2
        forger.pages = {}
        enter(ppce)


@pytest.mark.parametrize("fault", ["down", "slow", "another issuer", "in the clear"])
def test_a_provider_that_cannot_be_discovered_lets_nobody_in(ppce, fault):
    with Forger() as forger:
        issuer = "http://127.0.0.1:1" if fault == "down" else forger.url
        forger.delay = 60 * (fault == "slow")
        wrong = {
            "another issuer": {"issuer": "https://other.example"},
            "in the clear": {"token_endpoint": "http://id.invalid/"},
        }
        forger.pages = {"openid-configuration": wrong.get(fault, {})}
        ppce.serve({"app": probe()}, oidc={"issuer": issuer, "client_id": "ppce", "audience": "api"})
        assert ppce.ask("app").status == 200
        with ThreadPoolExecutor() as pool:
            program = pool.submit(bearer, ppce, forger.token(aud="api", iss=issuer))
            assert Jar(ppce).go(ppce.url("app")).status == (502 if fault in wrong else 503)
            assert program.result().status == 503
        why = {"down": "cannot reach", "slow": "did not answer in time", "another issuer": "calls itself"}
        assert why.get(fault, "not an HTTPS address") in ppce.log()


def test_wrong_settings_are_named(ppce):
    usual = {"issuer": "https://id.invalid", "client_id": "ppce"}
    for change, message in [
        ({"issuer": "http://id.invalid"}, "not an HTTPS address"),
        ({"issuer": "https://id.invalid/.well-known/openid-configuration"}, 'write "https://id.invalid"'),
        ({"audience": "ppce"}, "an ID token would pass"),
        ({"levels": {"secrt": []}}, 'did you mean "secret"'),
        ({"roles": {"medic": ["medics"]}}, '"groups=medics"'),
        ({"client_secret_file": "missing"}, "oidc.client_secret_file: cannot read"),
    ]:
        ppce.configure({}, oidc=usual | change)
        assert message in ppce.run("serve", status=2).stderr


def test_a_session_ends_at_its_limit_whatever_the_provider_says(ppce, provider):
    serve(ppce, provider, session="6s")
    jar = enter(ppce)
    until_asked(ppce, jar, lambda it: it.status == 401)


def test_a_reload_changes_what_a_claim_gives(ppce, provider):
    serve(ppce, provider, {"roles": {"medic": ["groups=staff"]}})
    assert ask(ppce, enter(ppce)).received("X-Ppce-Roles") == ["medic"]
    ppce.configure({"app": probe()}, oidc=provider.settings(ppce, roles={"medic": ["groups=medics"]}))
    ppce.run("reload")
    assert ask(ppce, enter(ppce)).received("X-Ppce-Roles") == [""]
