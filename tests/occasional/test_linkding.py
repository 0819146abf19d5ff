"""linkding, with the manual's settings.

PPCE_TEST_LINKDING names a checkout that has a migrated database in `data`, and an environment with gunicorn in `.venv`.
"""

import os
import re
import shutil
from pathlib import Path

from harness import Jar, need
from recipes import recipe


def test_each_user_keeps_her_own_bookmarks(unprivileged):
    ppce, checkout = unprivileged, os.environ.get("PPCE_TEST_LINKDING")
    need(checkout, "PPCE_TEST_LINKDING")
    shutil.copytree(checkout, ppce.folder / "apps/linkding", ignore=shutil.ignore_patterns(".venv", ".git"))
    ppce.serve({"app": recipe(ppce, "linkding", Path(checkout, ".venv/bin"))})
    hers, his = (Jar(ppce).sign_in(user, "app") for user in ["alice", "bob"])
    token = re.search(
        r'name="csrfmiddlewaretoken" value="(\w+)"', hers.go(ppce.url("app", "/bookmarks/new")).text
    )[1]
    form = {
        "csrfmiddlewaretoken": token,
        "url": "https://example.org/",
        "title": "Her diagnosis",
        "tag_string": "",
    }
    assert hers.go(hers.url, form).status == 200
    ppce.run("stop", ppce.ask("app").instance)
    assert ["Her diagnosis" in jar.go(ppce.url("app", "/bookmarks")).text for jar in [hers, his]] == [
        True,
        False,
    ]
