"""Finds the runs of GPU steps that can be replayed as CUDA graphs. Any other step splits a run."""

import itertools
from collections.abc import Callable, Sequence

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Gpu
from blobflow.runtime.execute.lowering import Runnable
from blobflow.runtime.execute.replay import Part, Replay, Sightings, capture, sightings
from blobflow.runtime.execute.steps import Env
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.op.context import Context


def capture_runs(block: Block, steps: Sequence[tuple[Call | None, Runnable]]) -> list[Runnable]:
    result: list[Runnable] = []
    run: list[Part] = []
    made, read = set[int](), set[int]()

    def end_run() -> None:
        if run:
            result.append(_GpuRun(block, run.copy()))
        for collection in (run, made, read):
            collection.clear()

    for call, step in steps:
        if call and isinstance(step.device, Gpu) and _may_capture(block, call):
            if run and run[0].step.device is not step.device:
                end_run()
            run.append(Part(call, step))
            made.update(call.outputs)
            read.update(call.inputs)
        else:
            # What needs nothing of the run, such as the upload of a later operator's input, goes before it.
            independent = call and call.pure and not call.fixed and made.isdisjoint(call.inputs)
            if not (independent and read.isdisjoint(step.frees)):
                end_run()
            result.append(step)
    end_run()
    return result


def _may_capture(block: Block, call: Call) -> bool:
    # A user's code may reach the host in ways that a capture does not notice.
    is_ours = type(call.kernel or call.node.op).__module__.startswith("blobflow.")
    specs = [block.specs[value] for value in (*call.inputs, *call.outputs)]
    return is_ours and call.pure and not call.fixed and all(_is_static(spec, call.device) for spec in specs if spec)


def _is_static(spec: Spec, device: str) -> bool:
    """Whether the host sees the same of it at each run of the segment."""
    if spec.kind is not Kind.TENSOR or not spec.is_concrete or spec.ragged or spec.lod_level or 0 in spec.shape:
        return False
    return spec.device == device or (spec.value is not None and all(isinstance(x, int | float) for x in spec.value))


class _GpuRun:
    """Only running tells whether an operator waits for the GPU or uploads, so the first run tries each of them."""

    frees: Sequence[int] = ()

    def __init__(self, block: Block, parts: Sequence[Part]) -> None:
        gpu = parts[0].step.device
        assert isinstance(gpu, Gpu)
        self._block, self._parts, self._gpu = block, parts, gpu
        self.device, self.label = parts[0].step.device, f"{parts[0].step.label} to {parts[-1].step.label}"
        self._pieces: list[Callable[[Env, Context], None]] | None = None

    def run(self, env: Env, context: Context) -> None:
        if self._pieces is None:
            self._pieces = self._tried(env, context)
        else:
            for piece in self._pieces:
                piece(env, context)

    def _tried(self, env: Env, context: Context) -> list[Callable[[Env, Context], None]]:
        seen: Sightings = {}
        refused = set[Call]()
        for part in self._parts:
            inputs = {value: env[value] for value in part.call.inputs}
            seen.update(sightings(self._gpu, env, inputs))
            part.step.run(env, context)
            if part.call.placement:
                try:
                    capture(self._gpu, [part], inputs, context)
                except Exception:  # it has just run, so the capture is the cause, whatever the library calls it
                    refused.add(part.call)
        pieces: list[Callable[[Env, Context], None]] = []
        for is_refused, group in itertools.groupby(self._parts, lambda part: part.call in refused):
            replay = Replay(self._block, self._gpu, parts := list(group), seen)
            pieces += [replay.run] if replay.is_worthwhile and not is_refused else [part.step.run for part in parts]
        return pieces
