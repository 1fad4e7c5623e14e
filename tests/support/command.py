"""The command, in this process or in one of its own."""

import os
import pty
import subprocess
import sys

import pytest

import blobflow as bf
from blobflow.tools.cli import main
from support.processes import ROOT

COMMAND = [sys.executable, "-m", "blobflow"]
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])}


@pytest.fixture
def blobflow(tmp_path, monkeypatch, capsys):
    """Runs the command in `tmp_path`. Nets among the arguments are saved as text first."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        words = list(map(str, arguments))
        for i, argument in enumerate(arguments):
            if isinstance(argument, bf.NetDef):
                words[i] = f"net{i}.pbtxt"
                bf.save_net(argument, words[i])
        monkeypatch.setattr(sys, "argv", ["blobflow", *words])
        monkeypatch.setattr("warnings.showwarning", None)
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0, *capsys.readouterr()

    return call


def bar_shown(*arguments):
    """What a terminal gets on standard error, until a progress bar has given a rate."""
    ours, theirs = pty.openpty()
    environment = os.environ | ENVIRONMENT | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*COMMAND, *arguments], env=environment, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"records/s" not in shown:
            shown += os.read(ours, 4096)
        process.kill()
    os.close(ours)
    return shown
