"""Python in a process of its own, for what depends on imports or the environment."""

import os
import subprocess
import sys
from pathlib import Path


def in_new_process(code, **environment):
    root = Path(__file__).parents[2]
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, (root, root / "tests")))}
    done = subprocess.run([sys.executable, *code], cwd=root, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
