"""Python in a process of its own, for what depends on imports or the environment."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _environment(changes):
    return os.environ | changes | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))}


def in_new_process(code, **environment):
    done = subprocess.run(
        [sys.executable, *code], cwd=ROOT, env=_environment(environment), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@contextlib.contextmanager
def started(script, *arguments, **environment):
    pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=_environment(environment), text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
