"""Groups consecutive GPU steps that can be captured in a CUDA graph. `replay.py` captures and launches them."""

import itertools
from collections.abc import Callable, Sequence

from blobflow.runtime.compile.rewrites.block import Block, Call
from blobflow.runtime.devices import Gpu
from blobflow.runtime.execute.replay import GpuStep, InputRefs, Replay, capture, input_refs
from blobflow.runtime.execute.steps import Env, Runnable
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.op.context import Context


def capture_runs(block: Block, steps: Sequence[tuple[Call | None, Runnable]]) -> list[Runnable]:
    """Returns the steps, with each run of capturable steps on one GPU replaced by a single step."""
    result: list[Runnable] = []
    run: list[GpuStep] = []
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
            run.append(GpuStep(call, step))
            made.update(call.outputs)
            read.update(call.inputs)
        else:
            # A step that is independent of the run, such as the upload of a later operator's input, moves ahead of it
            # and does not end it.
            independent = call and call.pure and not call.opaque and made.isdisjoint(call.inputs)
            if not (independent and read.isdisjoint(step.frees)):
                end_run()
            result.append(step)
    end_run()
    return result


def _may_capture(block: Block, call: Call) -> bool:
    # A user's operator may use the host in ways that stream capture does not detect.
    is_ours = type(call.kernel or call.node.op).__module__.startswith("blobflow.")
    specs = [block.specs[value] for value in (*call.inputs, *call.outputs)]
    return is_ours and call.pure and not call.opaque and all(_is_static(spec, call.device) for spec in specs if spec)


def _is_static(spec: Spec, device: str) -> bool:
    """Whether a value is a dense tensor on `device`, or a host value that is the same at every run of the segment."""
    if spec.kind is not Kind.TENSOR or not spec.is_concrete or spec.ragged or spec.lod_level or 0 in spec.shape:
        return False
    return spec.device == device or (spec.value is not None and all(isinstance(x, int | float) for x in spec.value))


class _GpuRun:
    """Consecutive steps on one GPU, which become CUDA graphs where they can.

    Only a trial shows whether a plain operator synchronises or uploads, which a capture forbids. So the first run
    tries to capture each one alone, and splits the steps around those that fail.
    """

    frees: Sequence[int] = ()

    def __init__(self, block: Block, parts: Sequence[GpuStep]) -> None:
        gpu = parts[0].step.device
        assert isinstance(gpu, Gpu)
        self._block, self._parts, self._gpu = block, parts, gpu
        self.device, self.label = parts[0].step.device, f"{parts[0].step.label} to {parts[-1].step.label}"
        self._pieces: list[Callable[[Env, Context], None]] | None = None

    def run(self, env: Env, context: Context) -> None:
        if self._pieces is None:
            self._pieces = self._trial_run(env, context)
        else:
            for piece in self._pieces:
                piece(env, context)

    def _trial_run(self, env: list[Checked], context: Context) -> list[Callable[[Env, Context], None]]:
        seen: InputRefs = {}
        refused = set[Call]()
        for part in self._parts:
            inputs = {value: env[value] for value in part.call.inputs}
            seen.update(input_refs(self._gpu, env, inputs))
            part.step.run(env, context)
            if part.call.placement:
                try:
                    capture(self._gpu, [part], inputs, context)
                except Exception:  # the step has just succeeded, so any error is due to the capture
                    refused.add(part.call)
        pieces: list[Callable[[Env, Context], None]] = []
        for is_refused, group in itertools.groupby(self._parts, lambda part: part.call in refused):
            replay = Replay(self._block, self._gpu, parts := list(group), seen)
            pieces += [replay.run] if replay.is_worthwhile and not is_refused else [part.step.run for part in parts]
        return pieces
