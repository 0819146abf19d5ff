"""Starts Datasette on each database that this user can see under /data."""

import glob
import os
import sys

files = [word for path in sorted(glob.glob("/data/databases/*/*.db")) for word in ["--immutable", path]]
os.execv(sys.executable, [sys.executable, "-m", "datasette", "serve", "--port", os.environ["PORT"], *files])
