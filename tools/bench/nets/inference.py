"""N4 and N8 to N10: whole models on the CPU through `Model.run`, beside OpenVINO and ONNX Runtime."""

import contextlib
import itertools
import math
import random
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.harness import (
    ROUNDS,
    Figure,
    Settings,
    Skip,
    Worker,
    WrongResult,
    against,
    at_most,
    attempt,
    isolated,
)
from blobflow.tools.bench.nets import engines, zoo
from blobflow.tools.bench.nets.engines import BLOBFLOW, ONNX_RUNTIME, OPENVINO, Timing, Trial
from blobflow.tools.bench.nets.peak import peak_flops

_MEAN_RATIO, _WORST_RATIO, _SMALL_NET_RATIO, _SMALL_NET_MS = 1.2, 0.9, 2, 0.1
_NEW_SHAPE_RATIO, _NEW_SHAPE_SLOWDOWN = 2, 1.25
_INT8_SPEED_UPS = {"resnet50": 2.5, "mobilenet_v2": 1.5}
_FLOAT32_ERROR, _BFLOAT16_ERROR = 1e-3, 0.05  # the largest relative L2 errors that count as correct
_ONE_THREAD_MS = 5  # a peer that takes longer than this on several threads is not tried on one
_SHAPES_A_SECOND, _TURNS_AT_NEW_SHAPES = 16, 3  # each turn has a new process
_MATCHED_BOXES = 0.95


def relative_error(results: Sequence[Array], reference: Sequence[Array], detects: bool = False) -> float:
    """Returns the largest relative L2 error of any output. It is infinite for a wrong shape or a NaN."""
    if len(results) != len(reference):
        return math.inf
    errors = [
        (_error_of_boxes if detects and want.ndim == 2 else _error_of_array)(result, want)
        for result, want in zip(results, reference, strict=True)
    ]
    return math.inf if any(map(math.isnan, errors)) else max(errors)


def _error_of_array(result: Array, want: Array) -> float:
    if result.shape != want.shape:
        return math.inf
    return float(np.linalg.norm(result - want)) / (float(np.linalg.norm(want)) or 1)


def _error_of_boxes(result: Array, want: Array) -> float:
    """Returns the relative distance within which most rows of each table have one in the other.

    Engines order their detections differently, and rounding decides which of two nearly equal scores passes NMS.
    """
    if result.shape[1:] != want.shape[1:] or not (len(result) and len(want)):
        return _error_of_array(result, want)
    units = np.sqrt(np.square(want).mean(0) * want.shape[1]).clip(1e-6)
    tables = result / units, want / units
    distances = [np.linalg.norm(other - row, axis=1).min() for own, other in (tables, tables[::-1]) for row in own]
    return float(np.quantile(distances, _MATCHED_BOXES))


@dataclass
class Comparison:
    """Times the engines on one piece of work, and checks each against the first float32 result of a peer."""

    target: str
    name: str
    measure: Callable[[Trial], Timing]
    reference: list[Array] | None = None
    errors: dict[str, float] = field(default_factory=dict)  # by engine
    repeated: list[float] = field(default_factory=list)  # each turn's milliseconds once its new shapes repeat
    _trials: dict[str, Trial] = field(default_factory=dict)  # by the name of their figure

    def peer(self, trial: Trial) -> Figure:
        """Returns the figure of a peer's fastest thread setting. Half the threads may win with hyper-threading."""
        cores, figures = default_threads(), list[Figure]()
        for threads in sorted({cores, max(1, cores // 2), 1}, reverse=True):
            if threads == 1 and any((figure.value or 0) > _ONE_THREAD_MS for figure in figures):
                break
            what = f"{self.name}: {trial.engine} ({threads} thread{'s' * (threads > 1)})"
            figures.append(self._timed(what, replace(trial, threads=threads)))
            if figures[-1].value is None:
                return replace(figures[-1], what=f"{self.name}: {trial.engine}")
        return min(figures, key=lambda figure: figure.value or 0)

    def ours(self, trial: Trial) -> Figure:
        figure = self._timed(f"{self.name}: {BLOBFLOW}", trial)
        return replace(figure, goal="unchecked: no peer ran") if figure.value and self.reference is None else figure

    def in_turns(self, figures: Sequence[Figure], turns: int) -> list[Figure]:
        """Times the figures' trials again, one after another, so that a slow spell of the machine hits them alike.

        Returns the figures with the median of their turns.
        """
        times = {figure.what: [figure.value] for figure in figures if figure.value}
        for _, what in itertools.product(range(turns - 1), times):
            times[what].append(self._measured(self._trials[what]).milliseconds)
        return [replace(f, value=statistics.median(times[f.what])) if f.value else f for f in figures]

    def _measured(self, trial: Trial) -> Timing:
        timing = self.measure(trial)
        self.repeated += filter(None, [timing.repeated_milliseconds])
        return timing

    def _timed(self, what: str, trial: Trial) -> Figure:
        self._trials[what] = trial
        return attempt(self.target, what, "ms", partial(self._checked, trial))

    def _checked(self, trial: Trial) -> float:
        timing = self._measured(trial)
        if self.reference is None and trial.engine != BLOBFLOW and trial.precision == "float32":
            self.reference = timing.outputs
        if self.reference is not None:
            error = relative_error(timing.outputs, self.reference, trial.model.detects)
            if error >= self._tolerance(trial):
                raise WrongResult(f"the relative error is {error:.2g}")
            self.errors[trial.engine] = error
        return timing.milliseconds

    def _tolerance(self, trial: Trial) -> float:
        if trial.precision == "float32" and not trial.model.quantizes:
            return _FLOAT32_ERROR
        # Some models amplify rounding errors, and the peer's error shows by how much.
        return max(_BFLOAT16_ERROR, 2 * max(self.errors.values(), default=0)) if trial.engine == BLOBFLOW else math.inf


def n4(settings: Settings) -> Iterator[Figure]:
    yield from _fixed_shapes("N4", "float32", (OPENVINO, ONNX_RUNTIME), settings)


def n8(settings: Settings) -> Iterator[Figure]:
    precision: Any = "bf16"
    try:
        bf.Workspace("cpu", precision=precision).close()
    except bf.NetError as error:
        raise Skip(error.message) from None
    yield from _fixed_shapes("N8", precision, (OPENVINO,), settings)


def n9(settings: Settings) -> Iterator[Figure]:
    models = [(model, model.length) for model in zoo.find(settings, with_caffe2=False) if model.length]
    if not models:
        raise Skip("no model has a free length or width (see --paddle-models)")
    peak = default_threads() * isolated(peak_flops, 1, settings.seconds / 6)  # no lower than that of all at once
    for model, usual in models:
        lengths = new_lengths(usual, round(_SHAPES_A_SECOND * settings.seconds), model.multiple)
        measure = partial(_at_new_shapes, lengths)
        comparison = Comparison("N9", f"{model.name}, new shapes", measure)
        first = comparison.peer(Trial(OPENVINO, model)), comparison.ours(Trial(BLOBFLOW, model))
        peer, ours = comparison.in_turns(first, _TURNS_AT_NEW_SHAPES)
        yield from (peer, ours, against(ours, [peer], _NEW_SHAPE_RATIO))
        if peer.value and model.inputs[0].free_axes[1:] == [1]:  # a sequence, whose FLOPs grow with its length
            flops = isolated(model.flops) * statistics.fmean(lengths[engines.WARM_UP_SHAPES :]) / usual
            share = _NEW_SHAPE_RATIO * flops / (peer.value / 1000) / peak
            yield Figure("N9", f"{model.name}: share of the float32 peak that the target needs", 100 * share, "%")
        if ours.value and (repeated := statistics.median(comparison.repeated)):
            yield Figure("N9", f"{model.name}, the same shapes repeated: {BLOBFLOW}", repeated, "ms")
            what = f"{model.name}: time at new shapes over repeated ones"
            yield at_most("N9", what, ours.value / repeated, "x", _NEW_SHAPE_SLOWDOWN)


def n10(settings: Settings) -> Iterator[Figure]:
    """Each runtime's int8 results are checked against the float32 model's, and may differ as much as the peer's do."""
    if not (models := [model for model in zoo.find(settings, with_caffe2=False) if model.quantizes]):
        raise Skip("no model is quantized (see --paddle-models)")
    with contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(contextlib.closing(Worker())) for engine in (ONNX_RUNTIME, BLOBFLOW)}
        for model, batch in itertools.product(models, settings.batch_sizes):
            name, measure = (
                f"{model.name}, batch {batch}",
                partial(_at_fixed_shape, workers, batch, settings.seconds / 6),
            )
            original = measure(Trial(BLOBFLOW, zoo.Benchmarked.read(model.folder.with_name(model.quantizes))))
            comparison = Comparison("N10", name, measure, original.outputs)
            peer, ours = comparison.peer(Trial(ONNX_RUNTIME, model)), comparison.ours(Trial(BLOBFLOW, model))
            floats = Figure("N10", f"{name}: float32", original.milliseconds, "ms")
            yield from (peer, ours, against(ours, [peer], 1))
            yield from (floats, against(ours, [floats], _INT8_SPEED_UPS.get(model.quantizes, 1)))
            yield from (
                Figure("N10", f"{name}: {engine}'s error", e, "rel. L2") for engine, e in comparison.errors.items()
            )


def new_lengths(usual: int, timed: int, multiple: int = 1) -> list[int]:
    """Returns distinct lengths within half of the usual one, in random order, for the warm-up and the timed calls."""
    lengths = [n for n in range(max(1, usual // 2), usual + usual // 2 + 1) if n % multiple == 0]
    return random.Random(0).sample(lengths, min(len(lengths), engines.WARM_UP_SHAPES + max(1, timed)))


def _at_new_shapes(lengths: Sequence[int], trial: Trial) -> Timing:
    return isolated(engines.at_new_shapes, trial, lengths)


def _at_fixed_shape(workers: Mapping[str, Worker], batch: int, seconds: float, trial: Trial) -> Timing:
    return workers[trial.engine].call(engines.at_fixed_shape, trial, batch, seconds)


def _fixed_shapes(target: str, precision: str, peers: Sequence[str], settings: Settings) -> Iterator[Figure]:
    models = [model for model in zoo.find(settings) if not model.quantizes]
    threads, seconds = default_threads(), settings.seconds / 6 / ROUNDS
    peak = isolated(peak_flops, threads, settings.seconds / 6)
    yield Figure(target, f"float32 peak of {threads} threads", peak / 1e9, "GFLOP/s")
    ratios: dict[bool, list[Figure]] = {False: [], True: []}  # by whether the model is held out
    with contextlib.ExitStack() as stack:
        workers = {engine: stack.enter_context(contextlib.closing(Worker())) for engine in (*peers, BLOBFLOW)}
        for model in models:
            flops = 0
            for batch in settings.batch_sizes:
                name = f"{model.name}, batch {batch}"
                comparison = Comparison(target, name, partial(_at_fixed_shape, workers, batch, seconds))
                if precision != "float32":
                    with contextlib.suppress(Skip):
                        comparison.reference = workers[OPENVINO].call(engines.outputs, Trial(OPENVINO, model), batch)
                others = [comparison.peer(Trial(peer, model, precision)) for peer in peers]
                *others, ours = comparison.in_turns(
                    [*others, comparison.ours(Trial(BLOBFLOW, model, precision))], ROUNDS
                )
                is_small = any(other.value and other.value < _SMALL_NET_MS for other in others)
                ratios[model.held_out].append(against(ours, others, _SMALL_NET_RATIO if is_small else _WORST_RATIO))
                yield from (*others, ours, ratios[model.held_out][-1])
                if ours.value:
                    flops = flops or workers[BLOBFLOW].call(model.flops)
                    share = batch * flops / (ours.value / 1000) / peak
                    yield Figure(target, f"{name}: share of the float32 peak", 100 * share, "%")
                if precision != "float32":
                    for engine, error in comparison.errors.items():
                        yield Figure(target, f"{name}: {engine}'s error", error, "rel. L2")
    yield from summary(target, "tuned-on models", ratios[False])
    yield from summary(target, "held-out models", ratios[True])


def summary(target: str, group: str, ratios: Sequence[Figure]) -> Iterator[Figure]:
    """Yields the geometric mean and the worst of the ratios. A target is met only if every ratio was measured."""
    measured = [(ratio.value, ratio.subject.removesuffix(f": {BLOBFLOW}")) for ratio in ratios if ratio.value]
    if not measured:
        return
    mean, (worst, name) = statistics.geometric_mean(value for value, _ in measured), min(measured)
    for what, value, floor in (
        (f"geometric mean of {len(measured)} of {len(ratios)} cases", mean, _MEAN_RATIO),
        (f"worst, {name}", worst, _WORST_RATIO),
    ):
        met = value >= floor and len(measured) == len(ratios)
        yield Figure(target, f"{group}: {what}", value, "x", f"at least {floor:g}x", met)
