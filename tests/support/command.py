"""The command, in this process or in one of its own."""

import os
import sys
from pathlib import Path

import pytest

import blobflow as bf
from blobflow.tools.cli import main

ROOT = Path(__file__).parents[2]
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
