"""The models of N4, N8 and N9: finding their folders, making their inputs and counting their FLOPs.

A model's folder holds files that `bf.load` reads, `spec.json`, and usually `model.onnx` for the peers.
"""

import contextlib
import io
import json
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.harness import PEERS, Settings, Skip, isolated, require
from blobflow.tools.bench.nets import architectures
from blobflow.tools.inspect.command import inspect

_CAFFE2 = {"caffe2_resnet50": architectures.resnet50, "caffe2_squeezenet": architectures.squeezenet}


@dataclass(frozen=True)
class Input:
    """One entry of `inputs` in `spec.json`."""

    name: str
    dtype: str
    shape: Sequence[int]  # at batch 1
    free_axes: Sequence[int] = (0,)
    range: Sequence[int] | None = None  # of integers, without the upper end; floats are standard normal
    multiple: int = 1  # the size of a free axis other than the batch must be a multiple of this


@dataclass(frozen=True)
class Benchmarked:
    """A model's folder, with the contents of its `spec.json`."""

    folder: Path
    inputs: Sequence[Input]
    held_out: bool = False  # kernels are not tuned on it, so it shows how well the tuning generalises
    quantizes: str = ""  # the float32 model of which it is the int8 form

    @classmethod
    def read(cls, folder: Path) -> "Benchmarked":
        spec = json.loads((folder / "spec.json").read_text())
        return cls(
            folder, [Input(**entry) for entry in spec["inputs"]], spec.get("held_out", False), spec.get("quantizes", "")
        )

    @property
    def name(self) -> str:
        return self.folder.name + " (held out)" * self.held_out

    @property
    def length(self) -> int | None:
        """The usual size of the free axis other than the batch, or None if there is no such axis."""
        return next((entry.shape[axis] for entry in self.inputs for axis in entry.free_axes if axis), None)

    @property
    def multiple(self) -> int:
        return max(entry.multiple for entry in self.inputs)

    @property
    def detects(self) -> bool:
        """Whether it is an export of PaddleDetection's, which gives a row for each box that passes NMS."""
        return any(entry.name == "scale_factor" for entry in self.inputs)

    def feeds(self, batch: int, length: int | None = None) -> dict[str, Array]:
        """Returns seeded inputs. An input that the folder's `case.npz` records is tiled from that record."""
        rng, feeds, case = np.random.default_rng(0), {}, self.folder / "case.npz"
        recorded = dict(np.load(case)) if case.exists() else {}
        for entry in self.inputs:
            shape = [length if length and axis in entry.free_axes else size for axis, size in enumerate(entry.shape)]
            shape[0] = batch
            if (value := recorded.get(f"in/{entry.name}")) is not None:
                value = value[np.ix_(*(np.arange(size) % had for size, had in zip(shape, value.shape, strict=True)))]
            elif entry.range:
                value = rng.integers(entry.range[0], entry.range[1], shape)
            else:
                value = rng.standard_normal(shape, np.float32)
            feeds[entry.name] = np.ascontiguousarray(value, entry.dtype)
        return feeds

    def flops(self) -> int:
        """Returns the FLOPs of a run at batch 1, as `blobflow inspect` counts them."""
        shapes = [f"--shape={entry.name}={','.join(map(str, entry.shape))}:{entry.dtype}" for entry in self.inputs]
        with contextlib.redirect_stdout(io.StringIO()) as output:
            inspect.main([str(self.folder), "--device=cpu", "--json", *shapes], standalone_mode=False)
        return int(json.loads(output.getvalue())["nets"][-1]["at_least"]["flops"])


def find(settings: Settings, with_caffe2: bool = True) -> list[Benchmarked]:
    """Returns the models that the settings select. Those that are not given are written into the data folder."""
    folders = {spec.parent.name: spec.parent for spec in sorted(_paddle_models(settings).glob("*/spec.json"))}
    folders |= {name: settings.folder / name for name in _CAFFE2}
    if unknown := [name for name in settings.models if name not in folders]:
        raise Skip(f"there is no model {unknown[0]}; the models are {', '.join(folders)} (see --paddle-models)")
    names = [name for name in settings.models or folders if with_caffe2 or name not in _CAFFE2]
    for name in names:
        if not folders[name].exists():
            isolated(_write_caffe2, folders[name])
    return [Benchmarked.read(folders[name]) for name in names]


def _paddle_models(settings: Settings) -> Path:
    folder = settings.paddle_models or settings.folder / "paddle_models"
    names = [name for name in settings.models if name not in _CAFFE2]
    if settings.paddle_python and not folder.exists() and (names or not settings.models):
        command = [settings.paddle_python, "-E", str(PEERS / "paddle_models.py"), str(folder)]
        done = subprocess.run(command + ["--only", *names] * bool(names), capture_output=True, text=True)
        if done.returncode:
            raise Skip(f"Paddle failed: {done.stderr.strip().splitlines()[-1:]}")
    return folder


def _write_caffe2(folder: Path) -> None:
    model = bf.load(_CAFFE2[folder.name](folder), "cpu")
    entry = {"name": architectures.INPUT, "dtype": "float32", "shape": [1, *architectures.SAMPLE]}
    (folder / "spec.json").write_text(json.dumps({"inputs": [entry]}))
    with contextlib.suppress(Skip):  # the peers then report that the file is missing
        require("onnx", "ONNX")
        model.save(folder / "model.onnx", {architectures.INPUT: bf.Spec(("N", *architectures.SAMPLE), np.float32)})
