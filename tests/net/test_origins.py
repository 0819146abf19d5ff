"""`origins`: pages on other hosts that call an app or frame it."""

import pytest
from harness import Jar, asking, probe
from playwright.sync_api import expect

from net.test_browser import DOMAIN, sign_in

SPA = "https://spa.example.org"
CALL = """async (url) => {
    try {
        const options = {method: "PUT", credentials: "include", headers: {"Content-Type": "application/json"}, body: "{}"};
        const answer = await fetch(url, options);
        return Object.fromEntries((await answer.json()).headers)["X-Ppce-User"];
    } catch (error) {
        return error.name;
    }
}"""
FRAME = "src => void document.body.appendChild(Object.assign(document.createElement('iframe'), {src}))"


@pytest.mark.both_relays
def test_ppce_responds_to_a_preflight_and_only_the_setting_decides(ppce):
    ppce.serve({"api": probe(origins=[SPA + "/"])})
    asked = {"Access-Control-Request-Method": "PUT", "Access-Control-Request-Headers": "authorization"}
    listed, other = (
        ppce.ask("api", "/", None, "OPTIONS", headers={"Origin": it, **asked})
        for it in [SPA, SPA + ".evil.test"]
    )
    assert (listed.status, listed.headers["Access-Control-Allow-Origin"]) == (204, SPA)
    assert listed.headers["Access-Control-Allow-Headers"] == "authorization"
    assert (
        other.status == 403 and "Access-Control-Allow-Origin" not in other.headers and not ppce.ps(app="api")
    )
    unsigned = ppce.ask("api", user=None, headers={"Origin": SPA})
    assert (unsigned.status, unsigned.headers["Access-Control-Allow-Origin"]) == (401, SPA)
    generous = asking("/", ["Access-Control-Allow-Origin: *"])
    assert (
        "Access-Control-Allow-Origin"
        not in ppce.ask("api", generous, headers={"Origin": "https://evil.test"}).headers
    )
    cookie = Jar(ppce).sign_in("alice", "api").cookie("api")
    post = {"Sec-Fetch-Site": "cross-site", **cookie}
    assert [
        ppce.ask("api", "/", None, "POST", headers={"Origin": it, **post}).status
        for it in [SPA, "https://evil.test"]
    ] == [200, 403]


@pytest.mark.both_relays
@pytest.mark.parametrize("top", [{}, {"tls": {"self_signed": True}}], ids=["plain", "tls"])
def test_a_single_page_app_calls_its_api_and_an_unlisted_page_cannot(unprivileged, new_page, top):
    apps = {"spa": probe(), "api": probe(), "evil": probe()}
    ppce = unprivileged.serve(apps, domain=DOMAIN, **top)
    apps["api"]["origins"] = [ppce.url("spa", "")]
    ppce.configure(apps, domain=DOMAIN, **top)
    ppce.run("reload")
    for user in ["alice", "bob"]:
        page = new_page()
        sign_in(page, ppce.url("spa", "/page"), user)
        expect(page.get_by_role("heading")).to_have_text(user)
        assert page.evaluate(CALL, ppce.url("api", "/listed")) == user
        page.evaluate(FRAME, ppce.url("api", "/page"))
        expect(page.frame_locator("iframe").get_by_role("heading")).to_have_text(user)
        page.goto(ppce.url("evil", "/page"))
        expect(page.get_by_role("heading")).to_have_text(user)
        assert page.evaluate(CALL, ppce.url("api", "/unlisted")) == "TypeError"
        page.evaluate(
            "url => fetch(url, {method: 'POST', mode: 'no-cors', credentials: 'include'})",
            ppce.url("api", "/unlisted"),
        )
        assert [each["path"] for each in ppce.ask("api", "/seen", user).json] == ["/listed", "/page"]
