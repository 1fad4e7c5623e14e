"""An instance of a reading operator, which opens its own database and iterates over it."""

from collections.abc import Iterator, Mapping
from typing import Any, Self

from blobflow.builder import Blob, Net, calls
from blobflow.ops.instance import Instance
from blobflow.proto import OpDef
from blobflow.proto.errors import EndOfData, NetError
from blobflow.runtime.ir.spec import Kind
from blobflow.runtime.op import registry
from blobflow.runtime.op.arguments import parameters, unknown_argument
from blobflow.runtime.op.base import Operator
from blobflow.streaming.stream import Stream, stream


class ReaderInstance(Instance):
    """An instance of a reading operator.

    With `db=` it opens the data itself: a `for` loop over it gives a dict of fields for each batch, and a call returns
    the next batch. It then also takes the arguments of CreateDB, those of CreateReader if the operator reads from a
    reader, and `fields`: a declaration, or the names of the fields to give, which may include `_source`, `_index` and
    `_valid`. `batch_size` is by default `max_batch_size`. Without `db=` it is called on a handle, like any other
    instance.
    """

    def _op_def(self, arguments: Mapping[str, Any]) -> OpDef:
        self._stream: Stream | None = None
        self._loop: Iterator[dict[str, Any]] | None = None
        self._chain: dict[type[Operator], dict[str, Any]] = {}
        # An argument that several operators have goes to the last of them.
        known = {name: kind for kind in self.chain(self.operator) for name in parameters(kind)}
        if arguments.get("db") is None:
            if any(known.get(name, self.operator) is not self.operator for name in arguments):
                raise NetError('argument "db" is required', "without it, call the instance on a reader or a database")
            return super()._op_def(arguments)
        arguments = dict(arguments)
        fields = arguments.pop("fields", None)
        fields = [fields] if isinstance(fields, str) else fields
        picks = isinstance(fields, list | tuple) and all(isinstance(field, str) for field in fields)
        self._picked: Any = fields if picks else None
        self._declared: Any = None if picks else fields
        self._chain = {kind: {} for kind in self.chain(self.operator)}
        for name, value in arguments.items():
            if name not in known and not self.operator.from_caffe2:
                raise unknown_argument(name, known)
            self._chain[known.get(name, self.operator)][name] = value
        self._chain = {kind: dict(self._checked(kind, own)) for kind, own in self._chain.items()}
        return calls.op_def(self.operator, self._chain[self.operator])

    @staticmethod
    def chain(kind: type[Operator]) -> list[type[Operator]]:
        """Returns the operators that read from a path: CreateDB, CreateReader if needed, and `kind`."""
        takes_reader = Kind.READER in kind.inputs[0].kinds
        return [*map(registry.find, ["CreateDB", "CreateReader"][: 1 + takes_reader]), kind]

    @property
    def stream(self) -> Stream:
        """The underlying Stream, for `set_epoch()`, `skipped` and the like. The first access opens the data."""
        with self._lock, calls.errors_at(self._place):
            if not self._chain:
                raise NetError("it has no data of its own", "give it db=, or call it on a reader or a database")
            if self._stream is None:
                self._stream = stream(self._net(), self.device, fields=self._picked, **self._sharding())
            return self._stream

    def _sharding(self) -> dict[str, Any]:
        """Returns `shard=` for the stream. Only an instance's own arguments shard it, even in a distributed job."""
        return {} if any("num_shards" in arguments for arguments in self._chain.values()) else {"shard": None}

    def _net(self) -> Net:
        net = Net(self.name or type(self).__name__)
        source: tuple[Blob, ...] = ()
        *opening, _ = self._chain
        for kind in opening:
            fields = {"fields": self._declared} if kind is opening[-1] and self._declared is not None else {}
            source = (net.add(kind.__name__, *source, **self._chain[kind], **fields),)
        kind = self.operator
        names = calls.output_names(kind, self._op, self._count, calls.field_names(kind, source[0].spec))
        net.add(kind.__name__, *source, outputs=names, **self._chain[kind])
        net.output(*names)
        return net

    def __iter__(self) -> Iterator[dict[str, Any]]:
        self._loop = iter(self.stream)
        return self._loop

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Returns the next batch. After the last one it raises EndOfData, until a new loop starts."""
        if not self._chain:
            return super().__call__(*inputs, **keywords)
        if inputs or keywords:
            raise calls.placed_at(self._place, NetError("it reads from its db=, and so takes no inputs"))
        batches = self.stream
        with self._lock:
            self._loop = self._loop or iter(batches)
        try:
            return next(self._loop)
        except StopIteration:
            raise calls.placed_at(self._place, EndOfData("it has no more records", "loop over it again")) from None

    def __len__(self) -> int:
        return len(self.stream)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        return self.stream.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.stream.load_state_dict(state)
        self._loop = None

    def close(self) -> None:
        """Ends the reader's threads and releases its files. Batches already delivered stay valid."""
        if self._stream is not None:
            self._stream.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
