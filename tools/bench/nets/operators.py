"""Every family of operators and its gradients, beside the faster of Caffe2 and PyTorch.

An operator runs through `bf.ops`, and its gradient, which may be several operators, as a `Model`. The caller owns the
results and drops them, as with PyTorch. Operators that update their inputs run through `Workspace.run`. Each contender
has one thread, and the figures are the processor's time.
"""

import contextlib
import math
import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import blobflow as bf
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.arguments import encode_argument
from blobflow.tools.bench.harness import (
    PEERS,
    Figure,
    Settings,
    Skip,
    WrongResult,
    beside,
    cpu_seconds,
    on_one_thread,
    require,
    times_of,
)
from blobflow.tools.bench.nets.operator_cases import SIZES, Case, cases

_SHARE = 1 / 100  # of the settings' seconds, for each of the many measurements
_SMALL_MEAN_RATIO, _LARGE_WORST_RATIO = 1, 0.7
_RANDOM = ("Dropout", "GaussianFill", "UniformFill")


def operators(settings: Settings) -> Iterator[Figure]:
    return on_one_thread(measure, SIZES, settings)


def measure(size: str, settings: Settings, wanted: Callable[[str], Any] = bool) -> Iterator[Figure]:
    seconds, pool = settings.seconds * _SHARE, np.random.default_rng(0).standard_normal(5 << 20, np.float32)
    eager_ratios, ratios = [], []  # to PyTorch through `bf.ops`, and to the faster peer with the row's name
    with caffe2_timer(settings) as caffe2:
        for case in (case for case in cases(SIZES[size]) if wanted(case.name)):
            inputs = [x if isinstance(x, np.ndarray) else _drawn(pool[997 * i :], x) for i, x in enumerate(case.inputs)]
            for what, net, feeds, results in _nets(case, inputs, pool):
                checked = {} if case.name in _RANDOM else results
                peers = {
                    "Caffe2": partial(caffe2, net, feeds, checked, seconds),
                    "PyTorch": partial(_torch, case, inputs, feeds.get("dy"), checked, seconds),
                }
                is_eager = what == case.name and feeds.keys().isdisjoint(net.op[0].output)
                if what != case.name:
                    ours = _as_model(net, feeds, list(results), seconds)
                else:
                    ours = _eager(case, inputs, seconds) if is_eager else _in_workspace(net, feeds, seconds)
                yield beside("op", f"{what}, {size}", ours, times := times_of(peers))
                eager_ratios += [times["PyTorch"] / ours] if is_eager and "PyTorch" in times else []
                ratios += [(min(times.values()) / ours, what)] if times else []
    if size == "small" and eager_ratios:
        what, mean = (
            f"small, bf.ops over PyTorch: geometric mean of {len(eager_ratios)}",
            statistics.geometric_mean(eager_ratios),
        )
        yield Figure("op", what, mean, "x", f"at least {_SMALL_MEAN_RATIO}x", mean >= _SMALL_MEAN_RATIO)
    if size == "large" and ratios:
        yield Figure(
            "op", f"large: geometric mean of {len(ratios)}", statistics.geometric_mean(r for r, _ in ratios), "x"
        )
        worst, what = min(ratios)
        yield Figure(
            "op", f"large: worst, {what}", worst, "x", f"at least {_LARGE_WORST_RATIO}x", worst >= _LARGE_WORST_RATIO
        )


def _drawn(pool: Array, shape: tuple[int, ...]) -> Array:
    return pool[: math.prod(shape)].reshape(shape)


def _nets(case: Case, inputs: list[Array], pool: Array) -> Iterator[tuple[str, bf.NetDef, Any, Any]]:
    """Yields the forward net and then the gradient net, each with its feeds and the blobs that it must compute."""
    feeds, outputs = {f"x{i}": x for i, x in enumerate(inputs)}, case.outputs.split()
    arguments = [encode_argument(name, value) for name, value in case.arguments.items()]
    net = bf.NetDef(op=[bf.OpDef(type=case.name.split()[0], input=feeds, output=outputs, arg=arguments)])
    blobs = feeds | _run(net, feeds, outputs)
    yield case.name, net, feeds, {name: blobs[name] for name in (["y"] if "y" in outputs else outputs)}
    if case.learns:
        whole = bf.NetDef(op=[*net.op, bf.OpDef(type="SumElements", input=["y"], output=["loss"])])
        gradients = bf.add_gradients(whole, "loss", list(feeds)[: case.learns]).values()
        start = [op.type for op in whole.op].index("SumElementsGradient") + 1
        forward, backward = bf.NetDef(op=whole.op[: start - 3]), bf.NetDef(op=whole.op[start:])
        blobs |= _run(forward, feeds, [name for op in forward.op for name in op.output])
        for op in backward.op:
            op.input[:] = ["dy" if name in whole.op[start - 1].output else name for name in op.input]
        blobs["dy"] = _drawn(pool[5:], blobs["y"].shape)
        read = {name: blobs[name] for op in backward.op for name in op.input if name in blobs}
        names = [name if isinstance(name, str) else name[1] for name in gradients]
        yield f"{case.name}: gradient", backward, read, _run(backward, read, names)


@contextlib.contextmanager
def _fed(feeds: dict[str, Array]) -> Iterator[bf.Workspace]:
    with bf.Workspace() as workspace:
        for name, value in feeds.items():
            workspace.feed(name, value)
        yield workspace


def _run(net: bf.NetDef, feeds: dict[str, Array], names: list[str]) -> dict[str, Array]:
    with _fed(feeds) as workspace:
        return workspace.run(net, fetch=names) or {}


def _eager(case: Case, inputs: list[Array], seconds: float) -> float:
    return cpu_seconds(partial(getattr(bf.ops, case.name.split()[0])(**case.arguments), *inputs), seconds)


def _as_model(net: bf.NetDef, feeds: dict[str, Array], outputs: list[str], seconds: float) -> float:
    given = {name: x for name, x in feeds.items() if name != "sizes"}  # Concat's, which PyTorch's graph holds too
    with _fed(feeds) as workspace:
        model = bf.extract_model(net, workspace, list(given), outputs)
    return cpu_seconds(partial(model.run, given), seconds)


def _in_workspace(net: bf.NetDef, feeds: dict[str, Array], seconds: float) -> float:
    with _fed(feeds) as workspace:
        return cpu_seconds(partial(workspace.run, net), seconds)


def _torch(case: Case, inputs: list[Array], dy: Array | None, results: dict[str, Array], seconds: float) -> float:
    require("torch", "PyTorch")
    import torch

    if case.torch is None:
        raise Skip("PyTorch has no such function")
    torch.set_num_threads(1)
    tensors = [torch.tensor(x, requires_grad=dy is not None and i < case.learns) for i, x in enumerate(inputs)]
    run: Callable[[], Any] = partial(case.torch, torch, *tensors)
    if dy is not None:
        run = partial(
            torch.autograd.grad, run(), tensors[: case.learns], gradient := torch.tensor(dy), retain_graph=True
        )
        if any(result is gradient for result in run()):  # the others give a copy, which the caller owns
            run = partial(lambda grad: [x.clone() if x is gradient else x for x in grad()], run)
    for want, got in zip(results.values(), [run()] if dy is None else run(), strict=False):
        if not np.allclose(got, want, 1e-3, 1e-3 * np.abs(want).max()):
            raise WrongResult(f"{case.name} differs from PyTorch's")
    if case.gives_views:
        return cpu_seconds(lambda: [result.contiguous() for result in ([run()] if dy is None else run())], seconds)
    return cpu_seconds(run, seconds)


@contextlib.contextmanager
def caffe2_timer(settings: Settings) -> Iterator[Callable[..., float]]:
    """Yields a function that times a net in Caffe2. One process serves all nets, since Caffe2 is slow to start."""
    path, script = settings.folder / "operator.npz", PEERS / "caffe2_peer.py"
    with contextlib.ExitStack() as stack:
        peer: Any = settings.caffe2_python and stack.enter_context(
            subprocess.Popen([settings.caffe2_python, "-I", script, "operators", path], **_PIPES)
        )

        def time(net: bf.NetDef, feeds: Any, results: Any, seconds: float) -> float:
            if not peer:
                raise Skip("Caffe2 is not installed")
            arrays = {f"in/{k}": v for k, v in feeds.items()} | {f"out/{k}": v for k, v in results.items()}
            np.savez(path, net=np.frombuffer(net.SerializeToString(), np.uint8), **arrays)
            print(seconds, file=peer.stdin, flush=True)
            answer = peer.stdout.readline().strip()
            if answer == "wrong":
                raise WrongResult(f"{net.op[0].type} differs from Caffe2's")
            if answer in ("lacking", ""):
                raise Skip("Caffe2 cannot run it")
            return float(answer)

        yield time


_PIPES: dict[str, Any] = {
    "stdin": subprocess.PIPE,
    "stdout": subprocess.PIPE,
    "stderr": subprocess.DEVNULL,
    "text": True,
}
