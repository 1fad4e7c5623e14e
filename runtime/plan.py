"""Runs a PlanDef: nets in nested steps, which loop, stop on a blob, run concurrently and report on a timer."""

import threading
from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self

from blobflow.proto import ExecutionStep, NetDef, PlanDef
from blobflow.proto.errors import Closed, EndOfData, NetError, did_you_mean, raise_all
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.execute.interpreter import Interpreter, look_up
from blobflow.runtime.ir.spec import Kind
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.memory.blobs import host_copy, spec_of
from blobflow.runtime.op.context import Blobs, Context
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.threads.interrupts import start_thread
from blobflow.runtime.threads.waiting import (
    CancellationToken,
    Cancelled,
    Condition,
    DeadlockDetector,
    cancellation_tokens,
    check_cancelled,
    current_detector,
    run_in,
    wait_until,
)

MAX_INSTANCES = 1024  # each is a thread


class PlanHost(Protocol):
    """What a plan needs of the workspace that runs it."""

    sandbox: PathSandbox
    blobs: Blobs

    def executor_for(self, graph: Graph, wanted: Collection[str] | None) -> Interpreter: ...

    def context(self, blobs: Blobs | None = None) -> Context: ...


def run_plan(plan: PlanDef, workspace: PlanHost, wanted: Collection[str] | None) -> None:
    """Runs each step in turn. `wanted` names the blobs to keep besides the nets' state; None keeps them all."""
    graphs = plan_graphs(plan, lambda net: Graph(net, workspace.sandbox, net.SerializeToString()))
    raise_all([error for graph in graphs.values() for _, error in graph.errors])
    if wanted is not None:  # the nets of a plan talk to each other through blobs
        stops = (step.should_stop_blob for step in all_steps(plan.execution_step))
        wanted = {*wanted, *stops, *(name for graph in graphs.values() for name in graph.inputs)}
    runner = _Runner(workspace, {name: workspace.executor_for(graph, wanted) for name, graph in graphs.items()})
    detector = _detector_for(plan, graphs)
    for step in plan.execution_step:
        run_in(detector, cancellation_tokens(), partial(runner.run, step, workspace.blobs))


def _detector_for(plan: PlanDef, graphs: dict[str, Graph]) -> DeadlockDetector:
    """The plan's deadlock detector. Reporters run on a timer, outside it, so a wait on their queues is no deadlock."""
    nodes = [node for graph in graphs.values() for node in graph.nodes]
    fed = {node.op.site.inputs[0] for node in nodes if node.op.gives_entries}
    queues = {node.op.site.inputs[0] for node in nodes if node.input_ports and Kind.QUEUE in node.input_ports[0].kinds}
    steps = list(all_steps(plan.execution_step))
    timed = _nets_used([substep for step in steps for substep in step.substep if substep.HasField("run_every_ms")])
    reporters = [graphs[name] for name in (*timed, *(step.report_net for step in steps if step.HasField("report_net")))]
    shared = queues & {name for graph in reporters for name in graph.inputs}
    may_drain = bool(fed) and any(node.op.takes_batches for graph in reporters for node in graph.nodes)
    outer = current_detector()
    return DeadlockDetector(fed - shared, outer is not None and outer.is_alone and not shared and not may_drain)


def plan_graphs(plan: PlanDef, build: Callable[[NetDef], Graph]) -> dict[str, Graph]:
    """Checks the steps, and gives the graph of each net that they use, in the order of first use."""
    nets: dict[str, NetDef] = {}
    errors = []
    for net in plan.network:
        if nets.setdefault(net.name, net) is not net:
            errors.append(NetError(f'plan "{plan.name}" has two nets named "{net.name}"'))
    for step in all_steps(plan.execution_step):
        for error in _step_mistakes(step, nets):
            error.place = f'plan "{plan.name}", step "{step.name}"'
            errors.append(error)
    raise_all(errors)
    return {name: build(nets[name]) for name in dict.fromkeys(_nets_used(plan.execution_step))}


def all_steps(steps: Sequence[ExecutionStep]) -> Iterator[ExecutionStep]:
    for step in steps:
        yield step
        yield from all_steps(step.substep)


def _nets_used(steps: Sequence[ExecutionStep]) -> Iterator[str]:
    for step in steps:
        yield from step.network
        yield from _nets_used(sorted(step.substep, key=lambda substep: substep.HasField("run_every_ms")))
        if step.HasField("report_net"):
            yield step.report_net


def _step_mistakes(step: ExecutionStep, nets: Collection[str]) -> Iterator[NetError]:
    for name in [*step.network, *[step.report_net] * step.HasField("report_net")]:
        if name not in nets:
            yield NetError(f'there is no net named "{name}"', did_you_mean(name, nets))
    if step.network and step.substep:
        yield NetError("a step holds nets or substeps, never both")
    if step.HasField("should_stop_blob") and step.HasField("num_iter"):
        yield NetError("num_iter and should_stop_blob cannot be used together")
    if step.HasField("only_once") and not step.HasField("should_stop_blob"):
        yield NetError("only_once needs should_stop_blob")
    if step.HasField("report_net") and step.report_interval <= 0:
        yield NetError("report_net needs a report_interval above 0, in seconds")
    if step.HasField("run_every_ms") and step.run_every_ms <= 0:
        yield NetError("run_every_ms must be above 0")
    if step.num_concurrent_instances > MAX_INSTANCES:
        yield NetError(f"num_concurrent_instances is above the limit of {MAX_INSTANCES}")


@dataclass
class _Runner:
    workspace: PlanHost
    executors: dict[str, Interpreter]

    def run(self, step: ExecutionStep, blobs: Blobs) -> None:
        if step.create_workspace:
            blobs = ChildBlobs(blobs)
        self._check_stop_blob(step, blobs)
        reporters = [
            (substep.run_every_ms / 1000, partial(self.run, substep, blobs))
            for substep in step.substep
            if substep.HasField("run_every_ms")
        ]
        if step.HasField("report_net"):
            reporters.append((step.report_interval, partial(self._run_net, step.report_net, blobs)))
        if not reporters:
            return self._loop(step, blobs)
        done = threading.Event()

        def work() -> None:
            try:
                self._loop(step, blobs)
            finally:
                done.set()

        def report(seconds: float, run: Callable[[], None]) -> None:
            finished = False
            while not finished:  # a reporter runs once more at the end, however short the step
                finished = done.wait(seconds)
                check_cancelled()
                run()

        _run_concurrently([work], [partial(report, *pair) for pair in reporters])

    def _check_stop_blob(self, step: ExecutionStep, blobs: Blobs) -> None:
        """Refuses a should_stop_blob that no net writes, since the step would loop for ever."""
        name = step.should_stop_blob
        if step.HasField("should_stop_blob") and name not in blobs:
            graphs = [executor.graph for executor in self.executors.values()]
            if not any(name in graph.written or graph.writes_unnamed for graph in graphs):
                written = [blob for graph in graphs for blob in graph.written]
                raise NetError(
                    f'step "{step.name}": no net writes its should_stop_blob "{name}"', did_you_mean(name, written)
                )

    def _loop(self, step: ExecutionStep, blobs: Blobs) -> None:
        substeps = [substep for substep in step.substep if not substep.HasField("run_every_ms")]
        instances = max(1, step.num_concurrent_instances)
        parts: list[Callable[[], None]] = [partial(self._run_net, name, blobs) for name in step.network]
        parts += [partial(self.run, substep, blobs) for substep in substeps]
        if substeps and (instances > 1 or step.concurrent_substeps and len(substeps) > 1):
            together = parts * instances
            parts = [lambda: _run_concurrently(together)]
        stops = step.HasField("should_stop_blob")
        passes = 1 if step.only_once else None if stops else step.num_iter if step.HasField("num_iter") else 1
        done = 0
        while parts and (passes is None or done < passes):
            for part in parts:
                check_cancelled()
                part()
                if stops and _is_set(step.should_stop_blob, blobs):
                    return
            done += 1

    def _run_net(self, name: str, blobs: Blobs) -> None:
        self.executors[name].run(self.workspace.context(blobs))


def _is_set(name: str, blobs: Blobs) -> bool:
    if name not in blobs:
        return False
    value: Checked = look_up(blobs, name)
    if getattr(value, "size", 0) != 1 or value.dtype != bool:
        raise NetError(f'should_stop_blob "{name}" must be one bool, but is {spec_of(value)}')
    return bool(host_copy(value).item())


def _run_concurrently(jobs: Sequence[Callable[[], None]], reporters: Sequence[Callable[[], None]] = ()) -> None:
    """Runs each job in a thread. The first failure, or Ctrl-C, cancels the others and is raised."""
    detector = current_detector()
    if detector:
        detector.resize(len(jobs) - 1)  # the last job to end leaves its membership to this thread
    leaving = iter(range(len(jobs) - 1))
    failed, job_ended = CancellationToken(), Condition()
    tokens = (*cancellation_tokens(), failed)
    errors: list[BaseException] = []
    begun: list[threading.Thread] = []
    finished: list[None] = []

    def guarded(job: Callable[[], None], detector: DeadlockDetector | None) -> None:
        begun.append(threading.current_thread())  # a thread that starts too late to be joined is already cancelled
        try:
            run_in(detector, tokens, job)
        except EndOfData as end:  # not a failure: the other jobs may still have records to finish
            errors.append(end)
            if detector:
                detector.data_has_ended = True
        except BaseException as error:
            errors.append(error)
            failed.is_set = True
        finally:
            if detector and next(leaving, None) is not None:
                detector.resize(-1)
            finished.append(None)
            job_ended.notify_all()

    members = [(job, detector) for job in jobs] + [(job, None) for job in reporters]
    try:
        for member in members:
            start_thread(partial(guarded, *member), "blobflow-step")
        wait_until(partial(job_ended.wait, lambda: len(finished) == len(members)))
    finally:
        failed.is_set = True
        for thread in begun:
            thread.join()
    if errors:
        ended = any(isinstance(error, EndOfData) for error in errors)
        consequences = (Cancelled, EndOfData, Closed) if ended else Cancelled
        errors[:] = [min(errors, key=lambda error: (isinstance(error, consequences), not isinstance(error, EndOfData)))]
        raise errors.pop()  # popped, or a reference cycle would keep the workspace alive


class ChildBlobs(ChainMap[str, Any]):
    """The blobs of a step with `create_workspace`: new ones are its own, and those of the parent are shared."""

    def __init__(self, parent: Blobs) -> None:
        super().__init__({}, parent)

    def __setitem__(self, name: str, value: Any) -> None:
        own, parent = self.maps
        (parent if name not in own and name in parent else own)[name] = value

    def __ior__(self, written: Any) -> Self:  # type: ignore[override,misc]
        self.update(written)
        return self
