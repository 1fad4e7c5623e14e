"""Named blobs, and the nets that run on them."""

import os
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np

from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import Closed, DTypeError, Error, NetError, within
from blobflow.proto.files import PathLike
from blobflow.proto.io import as_net
from blobflow.proto.limits import check_limits
from blobflow.proto.tensors import DATA_TYPES
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.compile.rewrites import REWRITES
from blobflow.runtime.devices import Gpu, MemoryLease, device_name, get_device
from blobflow.runtime.execute.interpreter import Interpreter, Settings, look_up
from blobflow.runtime.execute.program import Program
from blobflow.runtime.ir.spec import SMALL, Kind
from blobflow.runtime.ir.values import Handle, LoDTensor, Value
from blobflow.runtime.memory.blobs import host_copy, snapshot, spec_of
from blobflow.runtime.memory.bounded_cache import BoundedCache
from blobflow.runtime.op.context import Blobs, Context, Discarded, Env, Shared
from blobflow.runtime.op.tuning import Precision
from blobflow.runtime.plan import run_plan
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.system.urls import given_urls
from blobflow.runtime.threads.forks import new_lock

_INTEGERS = int, np.integer
_CACHED_NETS = 128
_CACHED_NET_BYTES = 1 << 24  # a larger net embeds weights and is run only once, so it is not cached


class Workspace:
    """Holds named blobs and runs nets on them. Several threads may run nets in one workspace.

    Parameters
    ----------
    device : {"cpu", "gpu", "gpu:N", "auto"}, optional
        Overrides the nets' device options. "auto" takes a GPU if there is one.
    root : path, default "."
        The folder where a net's relative paths start. Nets may write only there and in `allow_write`.
    allow_write : path or list of paths, optional
        Further places where nets may write.
    allow_urls : str or list of str, optional
        The prefixes of the URLs that nets may read, such as "s3://bucket/".
    seed : int, default 0
        The seed of random operators.
    precision : {"float32", "bf16", "tf32", "fp16"}, default "float32"
        A lower precision lets a GPU trade accuracy for speed.
    optimize : bool, default True
        False runs nets in the plain interpreter, without compiling them.
    without : list of str, optional
        The names of compiler rewrites to turn off.
    sealed : bool, default False
        True forbids nets to write anywhere, and to read outside `root`.

    Examples
    --------
    >>> net = bf.Net()
    >>> y = net.Relu(net.input("x", (None,)), name="y")
    >>> with bf.Workspace() as ws:
    ...     ws.feed("x", np.float32([-1, 2]))
    ...     ws.run(net)
    ...     ws.fetch("y")
    array([0., 2.], dtype=float32)
    """

    def __init__(
        self,
        device: object = None,
        root: PathLike = ".",
        *,
        allow_write: PathLike | Iterable[PathLike] = (),
        allow_urls: str | Iterable[str] = (),
        seed: int = 0,
        precision: Precision = "float32",
        optimize: bool = True,
        without: Iterable[str] = (),
        sealed: bool = False,
    ) -> None:
        self.device = None if device is None else get_device(device_name(device)).name
        if not isinstance(seed, _INTEGERS) or seed < 0:
            raise NetError(f"seed must be a whole number from 0, not {seed!r}")
        allow_write = [allow_write] if isinstance(allow_write, str | os.PathLike) else allow_write
        writable = tuple(Path(path).absolute() for path in allow_write)
        self.sandbox = PathSandbox(Path(root).absolute(), writable, sealed).allowing(allow_urls)
        self.settings = Settings(self.device, precision, frozenset([without] if isinstance(without, str) else without))
        if precision not in get_args(Precision):
            raise NetError(f"precision must be one of {', '.join(get_args(Precision))}, not {precision!r}")
        for name in self.settings.without - set(REWRITES):
            raise NetError(f'there is no rewrite "{name}"', f"they are {', '.join(REWRITES)}")
        self.blobs: Blobs = {}
        self._executor_type = Program if optimize else Interpreter
        self._executors = BoundedCache[tuple[bytes, frozenset[str] | None], Interpreter](_CACHED_NETS)
        self._recent: tuple[object, Interpreter] | None = None  # the entry that was last found
        self._lock = new_lock()
        this = weakref.proxy(self)  # without a cycle, dropping the workspace ends its readers' threads at once
        self._shared = Shared(lambda net: this.executor(net), lambda *args: this._subnet_executor(*args), seed)
        self.memory_lease = MemoryLease()
        self.memory_lease.devices.add(self.device)

    def feed(self, name: str, value: Any, lod: Sequence[Sequence[int]] | None = None) -> None:
        """Copies a value into a blob.

        Parameters
        ----------
        name : str
            The blob, which is created or replaced.
        value : array, bytes or list of bytes
            An array may come from any library, such as NumPy, CuPy or PyTorch.
        lod : list of lists of int, optional
            For a batch of sequences: the offsets at which they start and end, with a list for each level of nesting.

        Examples
        --------
        >>> ws = bf.Workspace()
        >>> ws.feed("words", np.arange(5), lod=[[0, 2, 5]])
        >>> ws.fetch("words"), ws.lod("words")
        (array([0, 1, 2, 3, 4]), [[0, 2, 5]])
        """
        self._check_open()
        device = get_device(self.device or "cpu")
        try:
            plain = type(value) is np.ndarray and value.dtype in DATA_TYPES and value.dtype != object and lod is None
            if plain and isinstance(device, Gpu) and (value.size > SMALL or value.dtype.kind == "f"):
                self.blobs[name] = device.upload(value)
            else:
                self.blobs[name] = snapshot(value, lod)
        except Error as error:
            error.place = f'blob "{name}"'
            raise

    def run(self, net_or_plan: Any, iterations: int = 1, fetch: Iterable[str] | None = None) -> dict[str, Any] | None:
        """Runs a net or a plan.

        Parameters
        ----------
        net_or_plan : Net, NetDef or PlanDef
            What to run. `bf.load_net` and `bf.load_plan` read one from a file.
        iterations : int, default 1
            The number of runs. 0 only checks a net, and creates the queues and readers that it reads from.
        fetch : list of str, optional
            The blobs to return. The workspace then keeps only those and the net's state, which is faster. By
            default it keeps every blob.

        Returns
        -------
        dict or None
            With `fetch`, a copy on the host of each of those blobs after the last run.

        Examples
        --------
        >>> net = bf.Net()
        >>> y = net.Relu(net.constant([-1.0, 2.0]), name="y")
        >>> bf.Workspace().run(net, fetch=["y"])
        {'y': array([0., 2.], dtype=float32)}
        """
        if not isinstance(iterations, _INTEGERS) or iterations < 0:
            raise NetError(f"iterations must be a whole number from 0, not {iterations!r}", "blobs are given with feed")
        names = None if fetch is None else [fetch] if isinstance(fetch, str) else list(fetch)
        if isinstance(net_or_plan, PlanDef):
            with within(f'plan "{net_or_plan.name}"'):
                check_limits(net_or_plan)
            for _ in range(iterations):
                run_plan(net_or_plan, self, names)
        else:
            if type(net_or_plan) is not NetDef and (urls := given_urls(net_or_plan)):
                self.sandbox = self.sandbox.allowing(urls)
            executor = self.executor(as_net(net_or_plan), names)
            for name in names or ():
                if name not in executor.graph.written and not executor.graph.writes_unnamed:
                    # Report a missing blob before any record is consumed.
                    look_up(self.blobs, name, executor.graph.written)
            if not iterations:
                self.executor_for(executor.graph, ()).open_handles(self.context())
            for _ in range(iterations - 1):
                executor.run(self.context())
            if iterations:
                deliver = _nothing if names is None else partial(self._results, executor, names)
                return executor.run(self.context(), deliver)  # type: ignore[no-any-return]
        return None if names is None else {name: self.fetch(name) for name in names}

    def _results(self, executor: Interpreter, names: list[str], env: Env) -> dict[str, Any]:
        return dict(zip(names, map(_fetched, names, executor.results(env, self.blobs, names)), strict=True))

    def fetch(self, name: str) -> Any:
        """Returns a host copy of the blob `name`. For a LoD tensor that is its rows, and `lod` gives the offsets."""
        self._check_open()
        return _fetched(name, look_up(self.blobs, name))

    def lod(self, name: str) -> list[list[int]]:
        """Returns the sequence offsets of the blob `name`, with a list for each level. A dense tensor has none."""
        value = look_up(self.blobs, name)
        return [level.tolist() for level in value.lod] if isinstance(value, LoDTensor) else []

    def queue(self, name: str) -> Any:
        """Returns the queue in the blob `name`, with `put(*blobs, timeout=None)`, `get(timeout=None)` and `close()`.

        Examples
        --------
        >>> net, ws = bf.Net(), bf.Workspace()
        >>> queue = net.CreateBlobsQueue(capacity=4, num_blobs=1, name="queue")
        >>> ws.run(net)
        >>> ws.queue("queue").put(np.arange(3))
        >>> ws.queue("queue").get()[0]
        array([0, 1, 2])
        """
        return self._handle(name, Kind.QUEUE)

    def reader(self, name: str) -> Any:
        """Returns the reader in the blob `name`.

        A reader has `len()`, `reset()`, `set_epoch(epoch)`, `state_dict()` and `load_state_dict(state)`.
        """
        return self._handle(name, Kind.READER)

    def close(self) -> None:
        """Closes every queue and reader, which wakes whoever waits on them, and frees the blobs and GPU memory."""
        with self._shared.lock:
            self._shared.closed, handles = True, list(self._shared.handles)
        for handle in handles:
            handle.close()
        self.blobs.clear()
        self._shared.kept_handles.clear()
        with self._lock:
            self._executors.clear()
            self._recent = None
        lease, self.memory_lease = self.memory_lease, MemoryLease()
        lease.release()  # now, and again when the last executor that someone else holds is dropped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __contains__(self, name: str) -> bool:
        return self.blobs.get(name, Discarded) is not Discarded

    def executor(self, net: NetDef, wanted: Collection[str] | None = None) -> Interpreter:
        """Returns the net's executor, which keeps the blobs in `wanted`, or all of them if that is None.

        Executors are cached by the net's content, since a caller may edit a net between runs.
        """
        self._check_open()
        key = net.SerializeToString(), None if wanted is None else frozenset(wanted)
        if (recent := self._recent) and recent[0] == key:  # comparing is quicker than hashing
            return recent[1]
        with self._lock:
            if key in self._executors:
                self._executors.move_to_end(key)
                self._recent = recent = key, self._executors[key]
                return recent[1]
        executor = self.executor_for(Graph(net, self.sandbox, key[0]), key[1])
        if len(key[0]) <= _CACHED_NET_BYTES:
            with self._lock:
                executor = self._executors.get(key, executor)
                self._executors.put(key, executor)
        return executor

    def executor_for(self, graph: Graph, wanted: Collection[str] | None, store_wanted: bool = True) -> Interpreter:
        """Builds an uncached executor. Unless `store_wanted`, the wanted values are computed but not put in blobs."""
        return self._leased(self._executor_type(graph, self.settings, wanted, store_wanted))

    def _subnet_executor(self, graph: Graph, results: Collection[str]) -> Interpreter:
        return self._leased(self._executor_type(graph, replace(self.settings, by_value=False), results, False))

    def _leased(self, executor: Interpreter) -> Interpreter:
        graph = executor.graph
        self.memory_lease.devices.update(self.device or node.device or node.op.default_device for node in graph.nodes)
        executor.memory_lease = self.memory_lease
        return executor

    def context(self, blobs: Blobs | None = None) -> Context:
        """Returns the context for one run of an executor, on `blobs` or by default on the workspace's own."""
        if self._shared.closed:  # tested inline to save a call in each run
            self._check_open()
        return Context(self._shared, self.blobs if blobs is None else blobs)

    def _handle(self, name: str, kind: Kind) -> Handle:
        self._check_open()
        value = look_up(self.blobs, name)
        if not isinstance(value, Handle) or value.spec.kind is not kind:
            raise DTypeError(f'blob "{name}" is a {spec_of(value).kind}, not a {kind}')
        value.exposed = True
        return value

    def _check_open(self) -> None:
        if self._shared.closed:
            raise Closed("the workspace is closed")


def _nothing(env: Env) -> None:
    pass


def _fetched(name: str, value: Value) -> Any:
    if isinstance(value, Handle):
        raise DTypeError(f'blob "{name}" is a {value.spec.kind}, which has no value to fetch')
    return host_copy(value.data if isinstance(value, LoDTensor) else value)
