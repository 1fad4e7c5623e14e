"""The public docstrings describe every parameter, and their examples run."""

import doctest
import inspect
import re

import numpy as np
import pytest

import blobflow as bf
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import parameters
from blobflow.runtime.op.registry import find
from blobflow.streaming.nets.preprocessing import KEYWORDS

FUNCTIONS = ["stream", "load", "write_db", "infer", "add_gradients", "add_optimizer", "extract_model"]
FUNCTIONS += ["load_net", "load_plan", "save_net", "arg", "register"]
CLASSES = ["Stream", "Model", "Workspace", "Net", "Blob", "Writer"]


@pytest.mark.parametrize("name", [*FUNCTIONS, *CLASSES, "ops", "Datasource"])
def test_examples_run(name, tmp_path, monkeypatch):
    public = getattr(pytest.importorskip("blobflow.ray") if name == "Datasource" else bf, name)
    methods = inspect.getmembers(public, inspect.isfunction) if name in CLASSES else []
    assert ">>>" in public.__doc__
    if name == "register":  # other tests must not find its example's operator
        monkeypatch.setattr(registry, "_operators", registry.registered())
    for label, documented in [(name, public), *methods]:
        (tmp_path / label).mkdir()
        monkeypatch.chdir(tmp_path / label)
        text = inspect.getdoc(documented) or ""
        examples = doctest.DocTestParser().get_doctest(
            text, {"bf": bf, "np": np, "__name__": "example"}, label, None, None
        )
        assert not doctest.DocTestRunner(verbose=False).run(examples).failed


@pytest.mark.parametrize("name", [*FUNCTIONS, "Model", "Workspace", "Net", "Writer"])
def test_every_parameter_is_described(name):
    public = getattr(bf, name)
    expected = {*inspect.signature(public).parameters}
    if name == "stream":
        expected |= {*parameters(find("CreateReader")), *KEYWORDS}
    entries = re.findall(r"^\**(\w+(?:, \w+)*)(?: : .*)?\n    ", inspect.getdoc(public), re.MULTILINE)
    assert expected <= {parameter for entry in entries for parameter in entry.split(", ")}
