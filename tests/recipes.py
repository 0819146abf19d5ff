"""The settings in docs/guides/recipes.md, as they are written there."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

from harness import ROOT, program

BLOCKS = re.findall(r"^```toml\n(.*?)^```", (ROOT / "docs/guides/recipes.md").read_text(), re.M | re.S)
RECIPES = tomllib.loads("".join(BLOCKS))


def recipe(ppce, name, *folders):
    """Puts the app's files and its program in place, and returns its settings."""
    for made in (ppce.folder / "apps/recipes").glob(name):
        made.rename(ppce.folder / "apps" / name)
    if name == "java":
        script = (
            "javac --release 17 Server.java && jar --create --file server.jar --main-class Server *.class"
        )
        program("javac")
        subprocess.run(["sh", "-c", script], cwd=ppce.folder / "apps/java", check=True)
    ppce.environment["PATH"] = os.pathsep.join(map(str, [*folders, Path(sys.executable).parent, "/usr/bin"]))
    return dict(RECIPES["apps"][name])
