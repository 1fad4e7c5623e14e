"""How large and how deep a net or plan may be, and what its names may hold. docs/reliability.md lists these."""

import itertools
from collections.abc import Iterable, Iterator

from blobflow.proto.errors import NetError
from blobflow.proto.net_pb2 import ExecutionStep, NetDef, PlanDef

MAX_OPERATORS = 200_000
MAX_NESTING = 24  # a net in a net is three messages deep, and protobuf parses 100
MAX_PLAN_THREADS = 4096
MAX_ITERATIONS = 100_000  # of all the loops in one run of a loaded model


def check_operator_count(count: int) -> None:
    if count > MAX_OPERATORS:
        raise NetError(f"it has more operators than the limit of {MAX_OPERATORS:,}")


def check_limits(message: NetDef | PlanDef) -> None:
    """Raises NetError if a net or plan exceeds a limit. It does not recurse, since nets may nest past the stack."""
    nets = [message] if isinstance(message, NetDef) else list(message.network)
    count = depth = 0
    while nets:
        if depth > MAX_NESTING:
            raise NetError(f"its nets are nested deeper than the limit of {MAX_NESTING}")
        count, depth = count + sum(len(net.op) for net in nets), depth + 1
        check_operator_count(count)
        arguments = [argument for net in nets for op in net.op for argument in op.arg]
        for name in itertools.chain((argument.name for argument in arguments), *map(_names, nets)):
            if type(name) is bytes:  # as protobuf gives what it cannot decode
                raise NetError(f"the name {name!r:.80} is not UTF-8")
        nets = [net for argument in arguments for net in ([argument.n] if argument.HasField("n") else argument.nets)]
    if isinstance(message, PlanDef) and max(_threads(message.execution_step, 1), default=0) > MAX_PLAN_THREADS:
        raise NetError(f"its steps would run in more threads than the limit of {MAX_PLAN_THREADS:,}")


def _names(net: NetDef) -> Iterator[str | bytes]:
    yield from (net.name, net.type, *net.external_input, *net.external_output)
    for op in net.op:
        yield from (op.type, *op.input, *op.output)
    for var in net.var:
        yield from (var.name, var.layout)
        for field in var.field:
            yield from (field.name, field.layout)


def _threads(steps: Iterable[ExecutionStep], depth: int) -> Iterable[int]:
    """Yields the most threads that each step uses at once."""
    for step in steps:
        if depth > MAX_NESTING:
            raise NetError(f"its steps are nested deeper than the limit of {MAX_NESTING}")
        inner = list(_threads(step.substep, depth + 1))
        copies = max(1, step.num_concurrent_instances)
        together = copies > 1 or step.concurrent_substeps or any(sub.HasField("run_every_ms") for sub in step.substep)
        yield max(1, copies * sum(inner) if together else max(inner, default=0))
