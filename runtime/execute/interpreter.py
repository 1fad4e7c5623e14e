"""The reference executor (`optimize=False`): resolves and runs each operator in turn, on its actual inputs.

It also holds what `Program` inherits: moving values between the workspace's blobs and a run's environment, and undoing
or committing a run that fails.
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from blobflow.proto.errors import Closed, Error, NetError, raise_all
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.compile.passes.resolve import Analysis, Resolver, analyse, missing_blob, resolve_node
from blobflow.runtime.execute.steps import Env, Step
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Checked, Handle, Value
from blobflow.runtime.memory.blobs import freeze, signature_of, spec_of
from blobflow.runtime.op.context import Blobs, Context, Discarded, Held
from blobflow.runtime.op.tuning import Precision
from blobflow.runtime.threads.interrupts import give_back


@dataclass(frozen=True)
class Settings:
    override: str | None = None  # the device that the user has chosen
    precision: Precision = "float32"
    without: frozenset[str] = frozenset()  # the names of the rewrites that are switched off
    # Whether a segment is compiled for the elements of inputs that determine shapes. In a loop they keep changing.
    by_value: bool = True


def discarded_blob(name: str) -> NetError:
    return NetError(f'blob "{name}" was optimised away by the last run that wrote it', "name it in that run's fetch")


class Interpreter:
    """Runs one graph. Threads may share it, since each run has its own environment.

    `wanted` names the blobs to keep besides the net's state (the blobs that it reads before writing, and its handles);
    None keeps them all. If `store_wanted` is false, the wanted blobs are only in what `run` returns, and the workspace
    receives the state alone.
    """

    memory_lease: object  # the workspace's, which must outlive the executor's GPU memory

    def __init__(
        self, graph: Graph, settings: Settings, wanted: Collection[str] | None = None, store_wanted: bool = True
    ) -> None:
        self.graph, self.settings, self.override = graph, settings, settings.override
        written = graph.written
        state = {*graph.inputs, *(graph.names[node.outputs[0]] for node in graph.nodes if node.op.makes_handle)}
        self.kept = {
            name: value for name, value in written.items() if wanted is None or name in wanted or name in state
        }
        staying = {name: value for name, value in self.kept.items() if store_wanted or name in state}
        self.stored = [(name, value) for name, value in staying.items() if value not in graph.published]
        self.stored.sort(key=itemgetter(1))  # in the order in which they are computed
        numbers = {value for _, value in self.stored}
        counts = itertools.accumulate((len(numbers.intersection(node.outputs)) for node in graph.nodes), initial=0)
        self.stored_before = dict(zip((node.op.site.key for node in graph.nodes), counts, strict=False))
        self._dropped: dict[str, Held] = dict.fromkeys(written.keys() - staying.keys(), Discarded)
        self._inputs = list(graph.inputs.items())  # those that each run takes from the blobs
        self._has_all_weights = False
        self._rewritten = [(name, value) for name, value in self._inputs if name in written]
        self._constants: Collection[int] = ()  # the folded ones
        self._opened: dict[Node, Value | None] = {}
        self._blank: Env = [None] * len(graph.names)
        # Values whose elements determine a shape, such as Reshape's second input.
        self._by_value = {
            value
            for node in graph.nodes
            for port, value in zip(node.input_ports, node.inputs, strict=False)
            if port.host and port.by_value and node.op.pure and settings.by_value
        }
        self._execute_quietly = np.errstate(all="ignore")(type(self)._execute)
        self._resolver = Resolver(graph, self.override)
        self._specs: dict[int, tuple[Hashable, Spec]] = {}  # each value's last signature and spec
        self.analysis = Analysis([])  # of the input signature that was last checked
        self._layouts: dict[int, str] = {}  # from the analysis, since arrays do not carry their layout

    @property
    def carries_state(self) -> bool:
        return self.graph.carries_state

    def fix_weights(self, weights: Mapping[str, Value]) -> None:
        """Says, before the first run, that these blobs never change, and that all other inputs are data."""
        for name, value in self._inputs:
            if name in weights and name not in self.graph.written:
                self._blank[value] = weights[name]
        self._inputs = [(name, value) for name, value in self._inputs if self._blank[value] is None]
        self._has_all_weights = True

    def run(self, context: Context, deliver: Callable[[Env], Any] | None = None) -> Any:
        """Runs the net once, and leaves what it wrote in the context's blobs. Gives the values, or `deliver` of them.

        If it fails for want of data or for a mistake in the net, the records that it took go back and nothing is
        written, so it can be run again. If an operator fails on a value, the batch counts as delivered: it is left
        in the blobs, but the net's state stays as it was. `deliver` is part of the run, so that an interrupt cannot
        come between the run's taking effect and the caller's having its results.
        """
        blobs = context.blobs
        env = self.gather(blobs)
        found: dict[str, Checked] = {name: env[value] for name, value in self._rewritten} if self._rewritten else {}
        context.frame = self, env, found
        try:
            try:
                # In a copy of the context variables, where an interrupt cannot leave the caller's NumPy warnings off.
                copy_context().run(self._execute_quietly, self, env, context)
                result = deliver(env) if deliver else env
                written = self._written(env, found)
            except Exception as error:
                self._after_failure(error, env, found, context)
                if context.shared.closed:  # closing removed the blobs and ended the queues, which caused the error
                    raise Closed("the workspace is closed") from None
                raise
        except BaseException as error:
            if not isinstance(error, Exception):  # an interrupt, perhaps of the handler above
                self._after_failure(error, env, found, context)
            raise
        finally:
            context.frame = None
        blobs |= written  # type: ignore[operator]  # not `update`: after a call, an interrupt could be raised
        return result

    def function(
        self, context: Context, varying: Sequence[str], results: Sequence[str]
    ) -> Callable[[Sequence[Checked]], list[Checked]]:
        """Returns the net as a function from the blobs `varying` to the blobs `results`, for use inside another run.

        Its other inputs are the context's blobs. The function stores nothing, and serves one thread.
        """
        fixed, inputs, written = self.gather(context.blobs), self.graph.inputs, self.graph.written
        places = [(at, inputs[name]) for at, name in enumerate(varying) if name in inputs]
        execute = self._repeater(fixed, [value for _, value in places], context)
        outputs = [written[name] for name in results if name in written]

        def call(operands: Sequence[Checked]) -> list[Checked]:
            env = fixed.copy()
            for at, value in places:
                env[value] = operands[at]
            execute(env)
            if len(outputs) == len(results):
                return [*map(env.__getitem__, outputs)]
            given = {**context.blobs, **dict(zip(varying, operands, strict=False))}  # some pass through untouched
            return [env[written[name]] if name in written else given[name] for name in results]

        return call

    def _repeater(self, fixed: Env, varying: Sequence[int], context: Context) -> Callable[[Env], None]:
        """Returns `_execute` for copies of `fixed` that differ in the values `varying`. It may add to `fixed`."""
        return partial(self._execute, context=context)

    def _written(self, env: Env, found: Blobs) -> dict[str, Held]:
        """Returns the blobs that a successful run stores. `found` holds the state blobs as the run found them."""
        written = self._dropped.copy()
        for name, value in self.stored:
            # Writing an unchanged value back would undo a write that another thread has made since.
            if (held := env[value]) is not None and held is not found.get(name):
                written[name] = held
                if type(held) is np.ndarray:  # `freeze`, without a call for each of a training step's many blobs
                    held.setflags(False)  # type: ignore[call-arg]
        return written

    def _after_failure(self, error: BaseException, env: Env, found: Blobs, context: Context) -> None:
        taking = isinstance(error, Error) and error.while_taking
        if (taking or isinstance(error, NetError) or not isinstance(error, Exception)) and not context.is_settled:
            return give_back(context.undo)
        context.blobs.update(self._dropped)
        self.commit(env, found, context.blobs, {} if context.is_settled else found)

    def commit(self, env: Env, found: Blobs, blobs: Blobs, instead: Blobs, part: slice = slice(None)) -> None:
        """Stores in `blobs` what the run has computed so far, of `self.stored[part]`. `instead` overrides values."""
        computed = {name: env[value] for name, value in self.stored[part]} | dict(instead)
        written = {
            name: freeze(held)
            for name, held in computed.items()
            if held is not None and held is not found.get(name) and name in self.graph.written
        }
        blobs.update(written)
        found.update(written)

    def results(self, env: Env, blobs: Blobs, names: Iterable[str]) -> list[Value]:
        """Returns the named blobs as this run left them, whatever other threads have written since."""
        values = []
        for name in names:
            number = self.graph.written.get(name)
            held = None if number is None else env[number]
            values.append(look_up(blobs, name) if held is None else held)
        return values

    def open_handles(self, context: Context) -> Env:
        """Checks the net, and runs only the operators that create the readers and queues that it takes batches from.

        Later runs reuse those handles, and skip those operators.
        """
        env = self.gather(context.blobs)
        self._check(env)
        for node in self.graph.nodes:
            if node.keeps_handle and all(env[value] is not None for value in node.inputs):
                self.interpret([node], env, context)
                self._opened[node] = env[node.outputs[0]]
        return env

    def gather(self, blobs: Blobs) -> Env:
        """Returns a new environment that holds the graph's inputs, its folded constants and its opened handles."""
        env = self._blank.copy()
        for name, value in self._inputs:
            held = blobs.get(name)
            if held is Discarded:
                self._refuse_if_read(name, value)
            else:
                env[value] = held
        for node, handle in self._opened.items():
            env[node.outputs[0]] = handle
        return env

    def _refuse_if_read(self, name: str, value: int) -> None:
        for node in self.graph.readers[value]:
            if value in node.inputs[: len(node.input_ports)]:
                raise self.graph.located(discarded_blob(name), node)

    def _execute(self, env: Env, context: Context) -> None:
        self._check(env)
        self.interpret([node for node in self.graph.nodes if node not in self._opened], env, context)

    def interpret(self, nodes: Iterable[Node], env: Env, context: Context, override: str | None = None) -> None:
        for node in nodes:
            inputs = [self._spec(value, env) for value in node.inputs]
            placement = resolve_node(self.graph, node, inputs, override or self.override)
            Step(self.graph, node, inputs, placement).run(env, context)

    def _check(self, env: Env) -> None:
        """Analyses the graph for these inputs, and raises every error that is found before any operator runs."""
        inputs = {name: self._spec(value, env, layout=False) for name, value in self.graph.inputs.items()}
        analysis = analyse(self.graph, inputs, self.override, resolver=self._resolver)
        raise_all(analysis.errors)
        self.analysis = analysis
        # A fed array has a layout only if one is declared.
        known = [*self.graph.declared_values.items(), *enumerate(analysis.specs)]
        self._layouts = {value: spec.layout for value, spec in known if spec and spec.layout}

    def _spec(self, value: int, env: Env, layout: bool = True) -> Spec | None:
        held = env[value]
        if held is None:
            return None
        # A folded constant's spec carries its elements too: they never change, and may reach a shape through other
        # operators.
        by_value = value in self._by_value or value in self._constants
        if type(held) is np.ndarray:
            signature, last = signature_of(held, by_value), self._specs.get(value)
            if last is None or last[0] != signature:
                last = self._specs[value] = signature, spec_of(held, by_value)
            spec = last[1]
        else:
            spec = spec_of(held, by_value)
        if layout and value in self._layouts and not isinstance(held, Handle):
            return spec.but(layout=self._layouts[value])
        return spec


def look_up(blobs: Blobs, name: str, other_names: Iterable[str] = ()) -> Value:
    value = blobs.get(name)
    if value is None:
        raise missing_blob(name, [*blobs, *other_names])
    if value is Discarded:
        raise discarded_blob(name)
    return value
