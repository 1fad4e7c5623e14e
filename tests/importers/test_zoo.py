"""Whole third-party models against what their own runtimes gave. The models are not part of the repository."""

import json
import runpy

import numpy as np
import pytest

import blobflow as bf
from support import conformance

ZOO = conformance.PUBLIC.with_name("zoo")


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ZOO.glob("*.npz")), ids=lambda path: path.stem)
def test_a_model_gives_its_runtimes_results(path, tmp_path):
    with np.load(path) as case:
        runpy.run_path(ZOO.parent.with_name("zoo.py"))["unpack"](case, tmp_path)
        feeds = {key.removeprefix("in/"): case[key] for key in case if key.startswith("in/")}
        wanted = [case[f"out/{column}"] for column in range(sum(key.startswith("out/") for key in case))]
        meta = json.loads(case["meta"].tobytes())
    results = bf.load(tmp_path).run(feeds)
    for column, (got, want) in enumerate(zip(results.values(), wanted, strict=True)):
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=meta["rtol"], atol=meta["atol"][column], strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)
