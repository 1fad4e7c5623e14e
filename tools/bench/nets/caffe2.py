"""N1 to N3: whole nets on the CPU, through `Model.run`."""

import importlib
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.registry import registered
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.harness import (
    Figure,
    Settings,
    Skip,
    WrongResult,
    against,
    at_most,
    best_of,
    in_caffe2,
    isolated,
    rate,
    require,
)
from blobflow.tools.bench.nets import architectures

MS = "ms"
_THREADS = sorted({1, default_threads()})
_CALL_MS, _OPERATOR_MS = 0.015, 0.005  # the time that a small net may take beyond Caffe2's
_ONNX_OPERATORS: dict[str, tuple[str, dict[str, Any]]] = {
    "SpatialBN": ("BatchNormalization", {}),
    "Sum": ("Add", {}),
    "AveragePool": ("GlobalAveragePool", {}),
    "FC": ("Gemm", {"transB": 1}),
    "Concat": ("Concat", {"axis": 1}),
}


@dataclass(frozen=True)
class Case:
    """A net, with the results that it must give after a set number of runs."""

    net: bf.NetDef
    weights: dict[str, Array]
    feeds: dict[str, Array]
    results: dict[str, Array]
    runs: int = 1
    rtol: float = 3e-4
    atol: float = 5e-5

    @classmethod
    def interpreted(cls, folder: Path, feeds: dict[str, Array]) -> "Case":
        model = bf.load(folder)
        with bf.Workspace(optimize=False) as workspace:
            for name, value in {**model.params, **feeds}.items():
                workspace.feed(name, value)
            return cls(model.net, dict(model.params), feeds, workspace.run(model.net, fetch=model.outputs) or {})

    @classmethod
    def recorded(cls, path: Path) -> "Case":
        """Loads a case recorded from Caffe2, from the tests' data. Most of its blobs are regenerated from a seed."""
        with np.load(path) as file:
            arrays = dict(file)
        meta, net = json.loads(arrays["meta"].tobytes()), bf.load_net(arrays["net"].tobytes())
        if missing := sorted({op.type for op in net.op} - registered().keys()):
            raise Skip(f"there is no {missing[0]} yet")
        feeds, results = ({k[len(p) :]: v for k, v in arrays.items() if k.startswith(p)} for p in ("in/", "out/"))
        rng = np.random.RandomState(meta.get("seed", 0))
        with bf.Workspace() as workspace:
            for name, blob in sorted(meta.get("seeded", {}).items()):
                workspace.feed(name, (rng.standard_normal(blob["shape"]) * blob["std"] + blob["mean"]).astype("f"))
            if "init_net" in arrays:
                workspace.run(bf.load_net(arrays["init_net"].tobytes()))
            made = workspace.blobs.keys() - feeds.keys() - set(_mutexes(net))
            weights = {name: workspace.fetch(name) for name in workspace.blobs if name in made}
        if (first := net.op[0].input[0]) in weights:
            feeds[first] = weights.pop(first)
        return cls(net, weights, feeds, results, meta.get("iterations", 1), meta["rtol"], meta["atol"])

    def check(self, results: dict[str, Array]) -> None:
        for name, want in self.results.items():
            if results[name].shape != want.shape or not np.allclose(results[name], want, self.rtol, self.atol):
                raise WrongResult(f'net "{self.net.name}" gave a wrong "{name}"')


def _mutexes(net: bf.NetDef) -> list[str]:
    """Returns the net's mutex blobs. They cannot be fed, so each contender creates its own."""
    return [op.input[0] for op in net.op if op.type == "AtomicIter"]


def n1(settings: Settings) -> Iterator[Figure]:
    yield from _full_size("N1", architectures.resnet50(settings.folder / "resnet50"), settings, 1.5)


def n2(settings: Settings) -> Iterator[Figure]:
    yield from _full_size("N2", architectures.squeezenet(settings.folder / "squeezenet"), settings, None)


def n3(settings: Settings) -> Iterator[Figure]:
    if settings.cases is None:
        raise Skip("no folder of recorded nets is given (see --cases)")
    ratios = []
    for path in sorted(settings.cases.glob("*.npz")):
        try:
            case = Case.recorded(path)
        except Skip as skip:
            yield Figure("N3", path.stem, None, goal=f"skipped: {skip}")
            continue
        seconds = settings.seconds / 3
        peer = _caffe2("N3", f"{path.stem}: Caffe2", case, settings, seconds)
        if case.runs > 1:
            ours = Figure("N3", f"{path.stem}: Workspace.run", isolated(_training, case, seconds), MS)
        else:
            folder = architectures.write_pair(settings.folder / path.stem, case.net, case.weights)
            ours = Figure("N3", f"{path.stem}: Model.run", isolated(_model, folder, case, seconds), MS)
        yield peer
        if not (peer.value and ours.value):
            yield ours
        elif peer.value > 1:
            ratios.append(peer.value / ours.value)
            yield from (ours, against(ours, [peer], 1))
        else:
            yield at_most(
                "N3", ours.what, ours.value, MS, round(peer.value + _CALL_MS + _OPERATOR_MS * len(case.net.op), 3)
            )
    if ratios:
        mean = statistics.geometric_mean(ratios)
        yield Figure("N3", "geometric mean of the nets over 1 ms in Caffe2", mean, "x", "at least 2x", mean >= 2)


def _full_size(target: str, folder: Path, settings: Settings, most_times_onnx: float | None) -> Iterator[Figure]:
    case, seconds = Case.interpreted(folder, {architectures.INPUT: architectures.images(1)}), settings.seconds
    caffe2 = _caffe2(target, "Caffe2", case, settings, seconds)
    one_dnn = _caffe2(target, "Caffe2 on oneDNN", case, settings, seconds, ("IDEEP",))
    trials = [(f"{n} threads", partial(isolated, _onnx_runtime, case, n, seconds)) for n in _THREADS]
    onnx = best_of(target, "ONNX Runtime", MS, trials)
    ours = Figure(target, "Model.run", isolated(_model, folder, case, seconds), MS)
    yield from (caffe2, one_dnn, onnx, ours)
    yield replace(against(ours, [caffe2], 2.5), what="  against Caffe2")
    yield replace(against(ours, [one_dnn], None), what="  against Caffe2 on oneDNN")
    if ours.value and onnx.value:
        what, ratio = "  of ONNX Runtime's time", ours.value / onnx.value
        yield (
            at_most(target, what, ratio, "x", most_times_onnx) if most_times_onnx else Figure(target, what, ratio, "x")
        )


def _milliseconds(run: Callable[[], object], seconds: float) -> float:
    def once() -> int:
        run()
        return 1

    for _ in range(3):  # warm-up: fusion compiles only once a shape has repeated
        run()
    return 1000 / rate(once, seconds)


def _model(folder: Path, case: Case, seconds: float) -> float:
    run = partial(bf.load(folder, inputs=list(case.feeds)).run, case.feeds, fetch=tuple(case.results))
    time = _milliseconds(run, seconds)
    case.check(run())
    return time


def _training(case: Case, seconds: float) -> float:
    with bf.Workspace() as workspace:
        for name, value in (case.weights | case.feeds).items():
            workspace.feed(name, value)
        workspace.run(bf.NetDef(op=[bf.OpDef(type="CreateMutex", output=[name]) for name in _mutexes(case.net)]))
        case.check(workspace.run(case.net, case.runs, case.results) or {})
        return _milliseconds(partial(workspace.run, case.net, fetch=()), seconds)


def _caffe2(
    target: str,
    name: str,
    case: Case,
    settings: Settings,
    seconds: float,
    ways: Sequence[str] = ("default", "dag", "EIGEN", "NNPACK"),
) -> Figure:
    path = settings.folder / "case.npz"
    arrays: dict[str, Any] = {f"in/{name}": value for name, value in (case.weights | case.feeds).items()}
    arrays |= {f"out/{name}": value for name, value in case.results.items()}
    net = np.frombuffer(case.net.SerializeToString(), np.uint8)
    np.savez(path, net=net, runs=case.runs, rtol=case.rtol, atol=case.atol, **arrays)
    figures = [
        best_of(
            target, name, MS, [(f"{way}, {n} threads", partial(in_caffe2, settings, "net", path, way, n, seconds / 3))]
        )
        for way in ways
        for n in _THREADS
    ]
    # Not every engine takes every net.
    return min(figures, key=lambda figure: figure.value or math.inf)


def _onnx_runtime(case: Case, threads: int, seconds: float) -> float:
    require("onnxruntime", "ONNX Runtime")
    require("onnx", "ONNX")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(_as_onnx(case), options, ["CPUExecutionProvider"])
    run = partial(session.run, list(case.results), case.feeds)
    case.check(dict(zip(case.results, run(), strict=True)))
    return _milliseconds(run, seconds)


def _as_onnx(case: Case) -> bytes:
    """Converts a net to ONNX. Only the operators that the nets of `architectures` use are supported."""
    onnx = importlib.import_module("onnx")
    helper = onnx.helper
    nodes: list[Any] = []
    latest: dict[str, str] = {}  # each blob's current name, since ONNX needs SSA form
    for number, op in enumerate(case.net.op):
        given = {argument.name: argument.i for argument in op.arg}
        kind, attributes = _ONNX_OPERATORS.get(op.type, (op.type, {}))
        if "kernel" in given:
            attributes = {
                "kernel_shape": [given["kernel"]] * 2,
                "strides": [given["stride"]] * 2,
                "pads": [given.get("pad", 0)] * 4,
            }
        inputs, output = [latest.get(name, name) for name in op.input], op.output[0]
        if op.type == "FC":
            nodes.append(helper.make_node("Flatten", inputs[:1], [f"rows{number}"]))
            inputs[0] = f"rows{number}"
        latest[output] = output if output in case.results else f"value{number}"
        nodes.append(helper.make_node(kind, inputs, [latest[output]], **attributes))
    feeds, results = (
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, value.shape) for name, value in blobs.items()]
        for blobs in (case.feeds, case.results)
    )
    weights = [onnx.numpy_helper.from_array(value, name) for name, value in case.weights.items()]
    graph = helper.make_graph(nodes, case.net.name, feeds, results, weights)
    return bytes(
        helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    )
