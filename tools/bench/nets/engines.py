"""The inference engines of N4, N8 and N9 behind one interface, and the timing loops that run in their processes."""

import gc
import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.tools.bench.harness import Skip, require
from blobflow.tools.bench.nets.zoo import Benchmarked

BLOBFLOW, OPENVINO, ONNX_RUNTIME = "Model.run", "OpenVINO", "ONNX Runtime"
WARM_UP_SHAPES = 8
_WARM_UP_CALLS = 3  # fusion compiles only once a shape has repeated
_NAP_SECONDS, _MOST_NAPS = 0.01, 200
_CHECK_EVERY = 8

Feeds: TypeAlias = Mapping[str, Array]
Run: TypeAlias = Callable[[Feeds], Any]  # returns the outputs in order, as a list or a mapping


@dataclass(frozen=True)
class Trial:
    """One engine with one setting, on one model."""

    engine: str
    model: Benchmarked
    precision: Any = "float32"
    threads: int = 0  # for a peer; 0 is its default

    def load(self, fixed: Feeds | None = None) -> Run:
        """Loads the model. An engine that compiles for given shapes takes them from `fixed`."""
        if self.engine == OPENVINO:
            return _openvino(self, fixed)
        if self.engine == ONNX_RUNTIME:
            return _onnx_runtime(self, fixed)
        return bf.load(self.model.folder, "cpu", precision=self.precision).run


@dataclass(frozen=True)
class Timing:
    milliseconds: float
    outputs: list[Array]
    repeated_milliseconds: float | None = None  # for changing shapes: the time once each shape has been repeated


def import_openvino() -> Any:
    """Imports OpenVINO without its usage telemetry. It falls back on a stub when that package fails to import."""
    require("openvino", "OpenVINO")
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    return importlib.import_module("openvino")


def import_onnx_runtime() -> Any:
    """Imports ONNX Runtime without its usage telemetry."""
    require("onnxruntime", "ONNX Runtime")
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    runtime = importlib.import_module("onnxruntime")
    runtime.disable_telemetry_events()
    return runtime


def _onnx_file(model: Benchmarked) -> Path:
    if not (path := model.folder / "model.onnx").exists():
        raise Skip("the model has no ONNX file")
    return path


def _openvino(trial: Trial, fixed: Feeds | None) -> Run:
    core = import_openvino().Core()
    if trial.precision == "bf16" and "BF16" not in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        raise Skip("OpenVINO has no bfloat16 on this processor")
    program = trial.model.folder / "model.pdmodel"
    try:
        model = core.read_model(program if program.exists() else _onnx_file(trial.model))
    except RuntimeError:  # its Paddle front end lacks some operators, such as GRU
        model = core.read_model(_onnx_file(trial.model))
    if fixed:
        model.reshape({name: list(value.shape) for name, value in fixed.items()})
    else:  # only the length stays dynamic
        model.reshape(
            {
                entry.name: [-1 if axis and axis in entry.free_axes else size for axis, size in enumerate(entry.shape)]
                for entry in trial.model.inputs
            }
        )
    options = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "bf16" if trial.precision == "bf16" else "f32",
        "INFERENCE_NUM_THREADS": trial.threads,
    }
    request = core.compile_model(model, "CPU", options).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True)


def _onnx_runtime(trial: Trial, fixed: Feeds | None) -> Run:
    if trial.model.detects and any(len(value) > 1 for value in (fixed or {}).values()):
        raise Skip("paddle2onnx converts NMS for one image only")
    runtime = import_onnx_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = trial.threads, 3
    session = runtime.InferenceSession(_onnx_file(trial.model), options, ["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def _outputs(results: Mapping[Any, Array] | Iterable[Array]) -> list[Array]:
    return list(results.values() if isinstance(results, Mapping) else results)


def outputs(trial: Trial, batch: int) -> list[Array]:
    feeds = trial.model.feeds(batch)
    return _outputs(trial.load(feeds)(feeds))


_loaded: list[tuple[tuple[Trial, int], Run, Feeds]] = []  # the process's latest model, which waits for its next turn


def at_fixed_shape(trial: Trial, batch: int, seconds: float) -> Timing:
    """Returns the median time of warm calls with the same inputs, and the outputs of the last one."""
    if not (_loaded and _loaded[0][0] == (trial, batch)):
        _loaded.clear()
        gc.collect()  # frees the previous model, and any threads that it owns
        feeds: Feeds = trial.model.feeds(batch)
        _loaded.append(((trial, batch), run := trial.load(feeds), feeds))
        for _ in range(_WARM_UP_CALLS - 1):
            run(feeds)
    (_, run, feeds), times = _loaded[0], list[float]()
    results, end = run(feeds), time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or not times:
        results = run(feeds)
        times.append(time.perf_counter() - start)
    _wait_until_idle()
    return Timing(1000 * statistics.median(times), _outputs(results))


def _wait_until_idle() -> None:
    """ONNX Runtime's threads spin long after a run, and would take a core from the engine whose turn is next."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_SECONDS)
        if time.process_time() - before < _NAP_SECONDS / 10:
            return


def at_new_shapes(trial: Trial, lengths: Sequence[int]) -> Timing:
    """Returns the mean time of one call at each length, after the first `WARM_UP_SHAPES` lengths, which are not timed.

    Call it in a new process, since an engine may cache what it compiled for a shape beyond the life of a model.
    """
    run, inputs = trial.load(), [trial.model.feeds(1, length) for length in lengths]

    def timed(feeds: Feeds) -> tuple[float, Any]:
        start = time.perf_counter()
        results = run(feeds)
        return 1000 * (time.perf_counter() - start), results

    for feeds in inputs[:WARM_UP_SHAPES]:
        run(feeds)
    new, kept, repeated = [], [], []
    for number, feeds in enumerate(inputs[WARM_UP_SHAPES:]):
        milliseconds, results = timed(feeds)
        new.append(milliseconds)
        if number % _CHECK_EVERY == 0:
            kept += [output.copy() for output in _outputs(results)]  # the repeated calls keep no result either
    if trial.engine == BLOBFLOW:
        for feeds in inputs[WARM_UP_SHAPES:]:
            repeated.append(statistics.median([timed(feeds)[0] for _ in range(_WARM_UP_CALLS + 3)][_WARM_UP_CALLS:]))
    return Timing(statistics.fmean(new), kept, statistics.fmean(repeated) if repeated else None)
