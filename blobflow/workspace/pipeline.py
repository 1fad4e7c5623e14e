"""Runs a net repeatedly for its outputs. `bf.stream` and `blobflow run` are both built on it."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, TypeVar

from blobflow.proto import NetDef, OpDef
from blobflow.proto.errors import DTypeError, EndOfData, NetError
from blobflow.readers.batch import Rows
from blobflow.readers.database import Database
from blobflow.readers.file_reader import FileReader
from blobflow.readers.reader import Reader
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.execute.interpreter import look_up
from blobflow.runtime.ir.spec import UNKNOWN, Kind, Spec
from blobflow.runtime.ir.values import Checked, Handle, Value
from blobflow.runtime.op.arguments import encode_argument
from blobflow.runtime.op.context import StreamKey
from blobflow.runtime.workspace import Workspace

T = TypeVar("T")


def set_arguments(op: OpDef, arguments: Mapping[str, Any]) -> None:
    for i in reversed(range(len(op.arg))):
        if op.arg[i].name in arguments:
            del op.arg[i]
    op.arg.extend(encode_argument(name, value) for name, value in arguments.items() if value is not None)


def with_arguments(net: NetDef, by_type: Mapping[str, Mapping[str, Any]]) -> NetDef:
    """A copy of the net, with these arguments set on every operator of each type."""
    changed = deepcopy(net)
    for op in changed.op:
        if by_type.get(op.type):
            set_arguments(op, by_type[op.type])
    return changed


def unused_name(name: str, *taken: Container[str] | Workspace) -> str:
    while any(name in names for names in taken):
        name += "_"
    return name


class Pipeline:
    """A net that is compiled for some outputs, with its databases and readers open.

    `written_as` is the unmodified net, for line numbers in errors. With `to_the_end`, the end of the data raises
    EndOfData even if the net's Read would give empty batches.
    """

    def __init__(
        self,
        workspace: Workspace,
        net: NetDef,
        outputs: Sequence[str],
        written_as: NetDef | None = None,
        to_the_end: bool = True,
    ) -> None:
        serialized = (written_as or net).SerializeToString()
        if to_the_end and any(argument.name == "throw_eof_exp" for op in net.op for argument in op.arg):
            net = with_arguments(net, {"Read": {"throw_eof_exp": None}})  # empty batches would go on for ever
        self.workspace = workspace
        self.graph = graph = Graph(net, workspace.sandbox, serialized)
        for name in outputs:
            if name not in graph.written and not graph.writes_unnamed and not graph.errors:
                look_up(workspace.blobs, name, graph.written)
        self.values = [graph.value_of(name) for name in outputs]
        self.executor = workspace.executor_for(graph, outputs, store_wanted=False)
        env: list[Checked] = self.executor.open_handles(workspace.context())
        self.specs: list[Spec] = [self.executor.analysis.specs[value] or UNKNOWN for value in self.values]
        for name, spec in zip(outputs, self.specs, strict=True):
            if spec.kind not in (Kind.TENSOR, Kind.BYTES, Kind.UNKNOWN):
                raise DTypeError(f'output "{name}" is a {spec.kind}, which has no value to give')
        self.takers = [node for node, _ in graph.batch_sources()]
        self.sources: dict[str, Handle] = {graph.names[value]: env[value] for _, value in graph.batch_sources()}
        self.readers = {name: source for name, source in self.sources.items() if isinstance(source, Reader)}
        self._outputs, self._to_the_end = outputs, to_the_end

    @property
    def ends(self) -> bool:
        """Whether repeated runs reach the end of the data, because some reading operator does not wrap around."""
        return any(not node.op.wraps for node in self.takers)

    def paths_read(self) -> Iterator[Path]:
        """The files and folders of the workspace's open databases."""
        for handle in self.workspace.blobs.values():
            if isinstance(handle, Database):
                yield from handle.location.paths()

    def step(self) -> tuple[list[Value], list[Rows]]:
        """Runs the net once, and returns its outputs and the records that it read. Raises EndOfData."""
        return self.step_to(lambda values, taken: (values, taken))

    def stream_key(self) -> StreamKey:
        """Returns the next run's RNG key, which is derived from the readers' seeds, shards and positions."""
        words: list[int] = []
        for source in self.sources.values():
            if isinstance(source, FileReader):
                words += source.random_key
            elif isinstance(source, Database):
                words += source.shard_id, source.position
            elif isinstance(source, Reader):
                words.append(source.options.seed)
        has_positions = all(isinstance(source, FileReader | Database) for source in self.sources.values())
        return StreamKey(tuple(words), Counter() if has_positions else None)

    def step_to(self, deliver: Callable[[list[Value], list[Rows]], T], key: StreamKey | None = None) -> T:
        """Runs the net once, and returns `deliver(outputs, records)`.

        If that is interrupted, the records go back to their readers.
        """
        executor, context = self.executor, self.workspace.context()
        context.stream_key = key

        # The annotations are quoted so that they are not evaluated for every batch.
        def finish(env: "list[Value | None]") -> "T | None":
            if context.ended and self._to_the_end:
                return None
            values = executor.results(env, context.blobs, self._outputs)
            for name, value in zip(self._outputs, values, strict=True):
                if isinstance(value, Handle):
                    raise NetError(f'output "{name}" is a {value.spec.kind}, which has no value to give')
            return deliver(values, list(context.taken.values()))

        result: T = executor.run(context, finish)
        if context.ended and self._to_the_end:
            self.workspace.context()  # raises Closed if closing the workspace ended the data
            raise EndOfData("the net's data has ended")
        return result

    def release(self) -> None:
        """Drops every reference to a file or a buffer. Call it after the workspace is closed."""
        vars(self).update(executor=None, graph=None, takers=[], sources=dict.fromkeys(self.sources))
        for reader in self.readers.values():
            reader.origin = ()  # the handles that the reader was made from
            reader.release()
