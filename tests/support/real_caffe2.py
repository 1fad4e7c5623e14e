"""Real Caffe2, in an interpreter of its own."""

import os
import subprocess

import pytest

PYTHON = os.environ.get("BLOBFLOW_CAFFE2_PYTHON")
needs_caffe2 = pytest.mark.skipif(not PYTHON, reason="BLOBFLOW_CAFFE2_PYTHON names no interpreter with Caffe2")


def run_caffe2(script, folder):
    """Runs a script that has `np`, `core` and `workspace`, in a folder."""
    header = "import numpy as np\nfrom caffe2.python import core, workspace\n"
    done = subprocess.run([PYTHON, "-c", header + script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
