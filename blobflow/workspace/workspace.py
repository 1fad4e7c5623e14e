"""`bf.Workspace`: the runtime's workspace, which can also be saved, restored and fed by other processes."""

import weakref
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from blobflow.operators.data.saved.checkpoint import Checkpoint, checkpoint_file
from blobflow.operators.data.saved.positions import (
    Handles,
    describe_handles,
    is_on_queue,
    is_python_object,
    restore_handles,
)
from blobflow.proto.errors import DataError, NetError, within
from blobflow.proto.files import PathLike
from blobflow.proto.saved_pb2 import WorkspaceProto
from blobflow.runtime import workspace
from blobflow.runtime.compile.graph import Graph
from blobflow.runtime.execute.interpreter import Interpreter
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.op.context import Blobs, Discarded
from blobflow.workspace.tracking import BlobRoles, OwnHandles

if TYPE_CHECKING:
    from blobflow.network.listener import Listener


class Workspace(workspace.Workspace):
    __doc__ = workspace.Workspace.__doc__

    _listener: "Listener | None" = None

    def listen(
        self,
        address: str,
        *,
        producers: int | None = None,
        queues: Iterable[str] | None = None,
        reconnect_timeout: float = 5.0,
        token: str | None = None,
        certificate: PathLike | None = None,
        key: PathLike | None = None,
    ) -> "Listener":
        """Serves the queues over gRPC until the workspace is closed, so that `bf.connect` can put entries in them.

        A queue's data ends when all its producers have closed it. One that dies is an error after its entries.

        Parameters
        ----------
        address : str
            "unix:PATH", which is private to this user, or "HOST:PORT". Port 0 takes a free one. Any address but a
            Unix socket or loopback needs `certificate`, `key` and a token.
        producers : int, optional
            How many producers each queue waits for. By default, those that come while another is still there, or
            within 2 seconds of the first.
        queues : list of str, optional
            The queues to serve, which nets may make later. By default, all.
        reconnect_timeout : float, default 5
            The seconds after which a producer whose connection has broken counts as dead.
        token : str, optional
            The secret that producers must give. By default it is `$BLOBFLOW_TOKEN`.
        certificate, key : path, optional
            The PEM files for TLS.

        Returns
        -------
        Listener
            It has the `address`, and `close()` and `with` to stop it earlier.

        Examples
        --------
        >>> net = bf.Net()
        >>> _ = net.CreateBlobsQueue(capacity=4, name="queue")
        >>> with bf.Workspace() as ws:
        ...     ws.run(net)
        ...     address = ws.listen("localhost:0").address
        ...     bf.connect(address).queue("queue").put(b"record")  # usually in another process
        ...     ws.queue("queue").get()
        (b'record',)
        """
        from blobflow.network.listener import Listener
        from blobflow.network.service import Service
        from blobflow.network.transport import ServerEndpoint, check_seconds

        self._check_open()
        if producers is not None and (not isinstance(producers, int) or producers < 1):
            raise NetError(f"producers must be a whole number from 1, not {producers!r:.60}")
        check_seconds("reconnect_timeout", reconnect_timeout)
        endpoint = ServerEndpoint(address, token, certificate, key)
        if self._listener and not self._listener.is_closed:  # each would end the data without the other's producers
            raise NetError(f"the workspace is listening at {self._listener.address} already", "close that listener")
        names = None if queues is None else {queues} if isinstance(queues, str) else set(queues)
        self._listener = listener = Listener(
            endpoint, Service(endpoint, self.blobs, names, producers, reconnect_timeout)
        )
        self._stop_listening = weakref.finalize(self, listener.close)  # also when the workspace is dropped, or at exit
        return listener

    def close(self) -> None:
        """Closes every queue, reader and listener, which wakes whoever waits on them, and frees the blobs."""
        super().close()
        if self._listener:
            self._stop_listening()

    def save(self, path: PathLike) -> None:
        """Atomically writes a checkpoint of every blob, the random state and the readers' positions.

        Call it between runs.

        Parameters
        ----------
        path : path
            The file to write. If it is a folder, the file is `checkpoint.minidb` in it.

        Examples
        --------
        >>> ws = bf.Workspace()
        >>> ws.feed("w", np.float32([1, 2]))
        >>> ws.save("checkpoint.minidb")
        >>> later = bf.Workspace()
        >>> later.restore("checkpoint.minidb")
        >>> later.fetch("w")
        array([1., 2.], dtype=float32)
        """
        self.to_checkpoint().write(path)

    def restore(self, path: PathLike) -> None:
        """Restores the workspace from a checkpoint. If that fails, the workspace is unchanged.

        Parameters
        ----------
        path : path
            What `save` or `blobflow run --checkpoint` wrote. A checkpoint from other nets is refused.
        """
        self._check_open()
        checkpoint = Checkpoint.read(path)
        with within(checkpoint_file(path)):
            self._roles.check_same_net(checkpoint, self.blobs)
            self.restore_from(checkpoint)

    def to_checkpoint(self) -> Checkpoint:
        """Returns an in-memory checkpoint. It copies no tensor, because tensors in blobs are immutable."""
        self._check_open()
        shared = self._shared
        blobs = {str.__str__(name): value for name, value in dict(self.blobs).items() if not is_python_object(value)}
        handles = self._handles(blobs)
        with shared.lock:
            state = WorkspaceProto(seed=str(shared.seed), run_counts=shared.run_counts)
        state.handles.extend(describe_handles(handles))
        state.discarded.extend(sorted(name for name, value in blobs.items() if value is Discarded))
        state.weights.update(self._roles.weights_in(blobs))
        values = {name: value for name, value in blobs.items() if name not in handles.blobs and value is not Discarded}
        return Checkpoint(values, state)

    def restore_from(self, checkpoint: Checkpoint) -> None:
        """Restores an in-memory checkpoint, without checking that it comes from this workspace's nets."""
        state, shared = checkpoint.state, self._shared
        if not (isinstance(state.seed, str) and state.seed.isdecimal() and len(state.seed) < 1000):
            raise DataError("the checkpoint's seed is damaged")
        handles = restore_handles(state.handles, self._handles(dict(self.blobs)), self.sandbox)
        # Drop what nets computed after the save, such as a counter or a reader, so that the rerun starts clean.
        for name in list(self._roles.computed):
            if not is_on_queue(self.blobs.get(name)):  # a producer thread may hold the queue
                self.blobs.pop(name, None)
        self.blobs.update(dict.fromkeys(state.discarded, Discarded) | checkpoint.values | handles.blobs)
        self._own_handles.replace(handles.owned)
        self._roles.adopt(state.weights)
        with shared.lock:
            shared.seed, shared.kept_handles = int(state.seed), handles.kept
            shared.run_counts.clear()
            shared.run_counts.update(dict(state.run_counts))
            shared.handles.update(handles.all())

    def feed(self, name: str, value: Any, lod: Sequence[Sequence[int]] | None = None) -> None:
        self._roles.note_feed(name, self.blobs.get(name))
        super().feed(name, value, lod)

    def executor_for(self, graph: Graph, wanted: Collection[str] | None, store_wanted: bool = True) -> Interpreter:
        self._roles.note(graph, self.blobs)
        self._own_handles.note(graph)
        return super().executor_for(graph, wanted, store_wanted)

    def _handles(self, blobs: Blobs) -> Handles:
        held = {name: value for name, value in blobs.items() if isinstance(value, Handle)}
        return Handles(held, dict(self._shared.kept_handles), self._own_handles.in_use())

    @cached_property
    def _own_handles(self) -> OwnHandles:
        return OwnHandles()

    @cached_property
    def _roles(self) -> BlobRoles:
        return BlobRoles()
