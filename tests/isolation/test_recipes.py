"""The manual's settings for well-known apps, in Chromium."""

import subprocess
import tomllib
from pathlib import Path

import pytest
from clinic import READS
from harness import ROOT, need, until
from net.test_browser import DOMAIN, run_cell, sign_in
from playwright.sync_api import expect
from recipes import RECIPES, recipe
from upstreams import Upstream

pytestmark = pytest.mark.timeout(300)


def visit(ppce, new_page, user):
    page = new_page()
    sign_in(page, ppce.url("app"), user)
    return page


@pytest.mark.parametrize(
    "name", ["streamlit", "gradio", "pyshiny", "rshiny", "marimo", "sinatra", "java", "php"]
)
def test_two_users_are_greeted_by_their_own_copies(with_tools, new_page, name):
    ppce = with_tools.serve({"app": recipe(with_tools, name)}, domain=DOMAIN)
    for user in ["alice", "bob"]:
        page = visit(ppce, new_page, user)
        expect(page.get_by_text(f"Hello, {user}")).to_be_visible()
    assert {row["user"] for row in ppce.ps()} >= {"alice", "bob"} and "has a template" in ppce.log()
    if name == "php":
        page.reload()
        expect(page.get_by_text("Visit 2")).to_be_visible()


@pytest.mark.parametrize("name", ["rshiny", "sinatra", "java", "php"])
def test_no_two_copies_draw_the_same_numbers(with_tools, name):
    app = recipe(with_tools, name) | {"per": "request", "warm": ["/", "/?random"]}
    unset = ["env", "-uLD_PRELOAD", "-uRUBYOPT", "-uJAVA_TOOL_OPTIONS"]
    bare = app | {"command": unset + app["command"], "accept_repeated_random": True}
    ppce = with_tools.serve({"app": app, "bare": bare})

    def repeats(app):
        draws = [ppce.ask(app, "/?random").json for _ in range(5)]
        return {source: len({str(it[source]) for it in draws}) < 5 for source in draws[0]}

    assert not any(repeats("app").values())
    # PHP seeds its own generators in each request.
    assert {source for source, does in repeats("bare").items() if not does} == {"mt_rand", "lcg"} & set(
        repeats("app")
    )


@pytest.mark.parametrize("change", [{}, {"home": False, "clone": True}], ids=["home", "cloned"])
def test_code_server_opens_each_users_own_files(with_tools, new_page, change):
    folder = ROOT / ".tools/code-server/bin"
    need((folder / "code-server").exists(), "code-server, which scripts/install-tools gets with micromamba")
    ppce = with_tools.serve({"app": recipe(with_tools, "code", folder) | change}, domain=DOMAIN)
    for user in ["alice", "bob"]:
        page = visit(ppce, new_page, user)
        expect(page.get_by_role("treeitem", name=".config")).to_be_visible()
        expect(page.get_by_role("treeitem", name="of-alice")).to_have_count(0)
        page.get_by_role("treeitem", name=".config").hover()
        page.get_by_role("button", name="New File...").first.click()
        page.locator(".explorer-item input").fill(f"of-{user}")
        page.keyboard.press("Enter")
        expect(page.get_by_role("tab", name=f"of-{user}")).to_be_visible()
        page.close()


def test_tiddlywiki_keeps_each_users_tiddlers(with_tools, new_page, packages, node):
    ppce, programs = with_tools, packages[1] / ".bin"
    (ppce.folder / "apps/tiddlywiki").mkdir()
    subprocess.run(
        [node, programs / "tiddlywiki", "wiki", "--init", "server"],
        cwd=ppce.folder / "apps/tiddlywiki",
        check=True,
    )
    ppce.serve({"app": recipe(ppce, "tiddlywiki", programs, Path(node).parent)}, domain=DOMAIN)
    page = visit(ppce, new_page, "alice")
    page.get_by_title("Create a new tiddler").click()
    with page.expect_response("**/tiddlers/New%20Tiddler"):
        page.get_by_title("Confirm changes to this tiddler").click()
    page.close()
    ppce.run("stop", ppce.ask("app").instance)
    saved = "/recipes/default/tiddlers/New%20Tiddler"
    assert ppce.ask("app", saved).json["creator"] == "alice" and ppce.ask("app", saved, "bob").status == 404


def test_pip_and_git_work_in_jupyterlab_from_two_servers_on_port_443(with_tools, new_page):
    ppce = with_tools
    app = tomllib.loads((ROOT / "examples/jupyterlab.toml").read_text())["apps"]["lab"] | recipe(ppce, "lab")
    app["env"] = {name: value.replace(".example.org", ".test") for name, value in app["env"].items()}
    with Upstream(ppce) as upstream:
        upstream.git_server()
        (ppce.folder / "labs.secret").rename(ppce.folder / "git.secret")
        here = {"address": upstream.address, "ca": "authority.pem"}
        services = {
            name: it | here | {"url": f"https://{name}.test"} for name, it in RECIPES["services"].items()
        }
        ppce.serve({"app": app}, services=services, domain=DOMAIN)
        code = (
            "import os, importlib; os.system('pip install -q tiny && git clone -q https://git.test/study.git');"
            " importlib.invalidate_caches(); import tiny; print(tiny.VALUE, open('study/README').read())"
        )
        run_cell(visit(ppce, new_page, "alice"), ppce.url("app"), code, "42 protocol")


def test_jupyterlab_deletes_a_file_and_a_folder_under_data(clinic):
    app = tomllib.loads((ROOT / "examples/jupyterlab.toml").read_text())["apps"]["lab"]
    recipe(clinic, "lab")
    command = [word.replace("/ppce/home", "/data") for word in app["command"] if "trash" not in word]
    clinic.open({"app": {"command": command, "files": True, "writes": ["sessions"], **READS}})
    clinic.load({"sessions/alice/folder/two": "more"})
    headers = {"Cookie": "_xsrf=any", "X-XSRFToken": "any"}
    for name in ["one", "folder"]:
        assert (
            clinic.ask("app", f"/api/contents/sessions/alice/{name}", method="DELETE", headers=headers).status
            == 204
        )
    until(lambda: clinic.addresses("sessions/alice") == [])
