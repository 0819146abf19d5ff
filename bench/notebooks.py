"""The part that sets JupyterLab behind ppce beside JupyterHub, with its quickest spawner and no isolation."""

import http.client
import os
import re
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlencode, urljoin, urlsplit

from instances import memory_in_use
from peers import free_port, listens
from report import Row
from rig import ROOT, Bench, Ppce, in_turn, trusting_all, wait_for

TOOLS = Path(sys.executable).parent
PASSWORD = "correct horse"
NAVIGATE = {"Accept": "text/html", "Sec-Fetch-Mode": "navigate", "Sec-Fetch-Dest": "document"}


class Browser:
    """Keeps cookies, follows redirects, and asks again while it is told to wait."""

    def __init__(self, headers: dict[str, str] | None = None) -> None:
        self.url, self.headers = "", NAVIGATE | (headers or {})
        self.cookies: dict[str, dict[tuple[str, str], str]] = {}

    def go(self, url: str, form: dict[str, str] | None = None) -> str:
        for _ in range(5000):
            self.url, parts = url, urlsplit(url)
            held = self.cookies.setdefault(parts.netloc, {})
            sent = (pair for (_, path), pair in sorted(held.items()) if parts.path.startswith(path))
            headers = {**self.headers, "Host": parts.netloc, "Cookie": "; ".join(sent)}
            headers |= {"Content-Type": "application/x-www-form-urlencoded"} if form else {}
            secure = partial(http.client.HTTPSConnection, context=trusting_all())
            connect = secure if parts.scheme == "https" else http.client.HTTPConnection
            with closing(connect("127.0.0.1", parts.port, timeout=120)) as connection:
                target = url.partition(parts.netloc)[2]
                connection.request("POST" if form else "GET", target, urlencode(form or {}), headers)
                answer = connection.getresponse()
                page, form = answer.read().decode(), None
            for cookie in answer.headers.get_all("Set-Cookie", []):
                path = re.search(r"(?i); path=([^;]*)", cookie)
                held[cookie.split("=")[0], path[1] if path else "/"] = cookie.split(";")[0]
            if "Location" in answer.headers:
                url = urljoin(url, answer.headers["Location"])
            elif "/spawn-pending/" in url:
                time.sleep(0.05)
            elif "Refresh" not in answer.headers:
                return page
        raise RuntimeError(f"{url} leads nowhere")


def sign_in(url: str, field: str, users: Iterator[int]) -> float:
    """From sending the password until JupyterLab's page has come."""
    browser = Browser()
    page = browser.go(url)
    form = {field: str(next(users)), "password": PASSWORD}
    form |= re.findall(r'name="(_xsrf)" value="([^"]*)"', page)
    start = time.perf_counter()
    if "jupyter-config-data" not in browser.go(browser.url, form):
        raise RuntimeError(f"{browser.url} is not JupyterLab")
    return time.perf_counter() - start


@contextmanager
def jupyterhub(folder: Path) -> Iterator[str]:
    folder.mkdir()
    port = free_port()
    settings = {
        "JupyterHub.bind_url": f"http://127.0.0.1:{port}",
        "JupyterHub.hub_bind_url": f"http://127.0.0.1:{free_port()}",
        "ConfigurableHTTPProxy.api_url": f"http://127.0.0.1:{free_port()}",
        "JupyterHub.authenticator_class": "dummy",
        "JupyterHub.spawner_class": "simple",
        "SimpleLocalProcessSpawner.home_dir_template": f"{folder}/{{username}}",
        "Spawner.args": ["--allow-root", "--LabApp.extension_manager=readonly"],
        "Spawner.default_url": "/lab",
    }
    (folder / "jupyterhub_config.py").write_text(
        "".join(f"c.{key} = {it!r}\n" for key, it in settings.items())
    )
    path = f"{TOOLS}:{ROOT}/.tools/hub/node_modules/.bin:{os.environ['PATH']}"
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            [TOOLS / "jupyterhub"], cwd=folder, env={"PATH": path}, stdout=log, stderr=log
        ) as hub,
    ):
        try:
            wait_for(lambda: listens(port) and "JupyterHub is now running" in (folder / "log").read_text())
            yield f"http://127.0.0.1:{port}/hub/login"
        finally:
            hub.terminate()


def with_passwords(bench: Bench, users: int, policy: str = "") -> Ppce:
    ppce = bench.ppce(users, policy)
    for user in range(users):
        ppce.run("user", "set", str(user), "--password-stdin", stdin=PASSWORD)
    return ppce


def notebooks(bench: Bench) -> Iterator[Row]:
    example = tomllib.loads((ROOT / "examples/jupyterlab.toml").read_text())["apps"]["lab"]
    command, count = [TOOLS / "jupyter-lab", *example["command"][1:]], max(bench.samples // 100, 3)
    with (
        with_passwords(bench, count + 1).serving(8, **{**example, "command": command}) as home,
        jupyterhub(bench.folder / "hub") as hub,
    ):
        added: list[list[int]] = [[], []]

        def at_rest() -> int:
            wait_for(lambda: len(home.ps("spare")) == example["spares"])
            time.sleep(1.5)
            return memory_in_use()

        def weighed(take: Callable[[], float], rises: list[int]) -> float:
            before, took = at_rest(), take()
            rises.append(at_rest() - before)
            return took

        doors = [(hub, "username"), (f"http://app.localhost:{home.port}/lab", "name")]
        takers = [partial(sign_in, *door, iter(range(count + 1))) for door in doors]
        for take in takers:
            take()
        peer, ours = in_turn(count, *(partial(weighed, *pair) for pair in zip(takers, added, strict=True)))
    path, faster = "Signing in to JupyterLab, with a kept home", peer.median / ours.median
    yield Row(path, str(ours), f"JupyterHub {peer}", faster, 20, "× faster", higher_is_better=True)
    theirs, own = (sum(rises) / count / 1e6 for rises in added)
    yield Row(
        "Memory for each user, with a kept home",
        f"{own:.0f} MB",
        f"JupyterHub {theirs:.0f}",
        own / theirs,
        None,
    )
