"""What a workspace tracks about the nets that it runs, so that it can check and restore a checkpoint."""

import hashlib
from collections.abc import Mapping
from weakref import WeakKeyDictionary

from blobflow.operators.data.saved.checkpoint import Checkpoint
from blobflow.proto.errors import DataError
from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.memory.blobs import spec_of
from blobflow.runtime.op.context import Held
from blobflow.runtime.threads.forks import new_lock


class BlobRoles:
    """Tells a workspace's weights from its other blobs, to detect a checkpoint from another net.

    A weight is a blob that a net updates, or that an init net makes. An init net is one that reads no blob and no
    record. Other blobs are feeds and results, whose shapes may differ from run to run.
    """

    def __init__(self) -> None:
        self.computed: set[str] = set()  # blobs that nets other than init nets write
        self._updated: set[str] = set()
        self._made_by_init_nets: set[frozenset[str]] = set()  # the blobs that each init net writes
        # Each weight's dtype and shape before any update, or "" if unknown. An update may change the shape.
        self._weights: dict[str, str] = {}

    def note(self, graph: Graph, blobs: Mapping[str, Held]) -> None:
        """Classifies the blobs of a net that is about to run for the first time."""
        if graph.errors:
            return
        outside = set(graph.inputs.values())
        read = {graph.names[v] for node in graph.nodes for v in node.inputs[: len(node.input_ports)] if v in outside}
        if read or graph.batch_sources():
            self.computed.update(graph.written)
            weights = {name: _described(blobs.get(name)) for name in read if name in graph.written}
            self._updated.update(weights)
        else:
            # Such as a counter that needs no first value.
            self.computed.update(graph.inputs.keys() & graph.written.keys())
            self._made_by_init_nets.add(frozenset(graph.written))
            weights = dict.fromkeys(graph.written, "")
        self.adopt(weights)

    def note_feed(self, name: str, earlier: Held | None) -> None:
        """Remembers the shape of a blob before it is first fed, since an init net may have made a placeholder."""
        if self._weights.get(name) == "":
            self._weights[name] = _described(earlier)

    def adopt(self, weights: Mapping[str, str]) -> None:
        self._weights.update({name: self._weights.get(name) or first for name, first in weights.items()})

    def weights_in(self, blobs: Mapping[str, Held]) -> dict[str, str]:
        results = self.computed - self._updated  # an init net may have made placeholders for results too
        known = self._weights.copy()
        return {name: known[name] for name in known.keys() - results if _described(blobs.get(name))}

    def check_same_net(self, checkpoint: Checkpoint, blobs: Mapping[str, Held]) -> None:
        theirs, ours = checkpoint.state.weights, self.weights_in(blobs)
        for name in sorted(theirs.keys() & checkpoint.values.keys()):
            saved, held = _described(checkpoint.values[name]), _described(blobs.get(name))
            if held and {saved, theirs[name]}.isdisjoint({held, ours.get(name) or held}):
                raise _from_another_net(f'its "{name}" is {saved}, and the workspace\'s is {held}')
        lacking = ours.keys() - {*checkpoint.values, *checkpoint.state.discarded}
        # An init net that first ran after the save has no blob in the checkpoint. If only some are missing, the
        # checkpoint is from another net.
        half_there = any(made & lacking and (made & ours.keys()) - lacking for made in self._made_by_init_nets.copy())
        if half_there or (theirs and ours and lacking == ours.keys()):
            raise _from_another_net(f'it has no "{min(lacking)}"')


def _described(value: Held | None) -> str:
    """Describes a tensor's or string's dtype and shape. Returns "" for any other value."""
    return "" if isinstance(value, Handle | type | None) else str(spec_of(value))


def _from_another_net(sign: str) -> DataError:
    return DataError(
        f"the checkpoint is from another net: {sign}", "to take only some of its blobs, use a Load operator"
    )


class OwnHandles:
    """Tracks the readers, databases and queues that nets create for themselves.

    Two nets may store theirs under one blob name, so the blobs alone would miss some. Each handle is keyed by a hash of
    its operator, which is the same in every process.
    """

    def __init__(self) -> None:
        self._identities: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
        self._restored: dict[str, Handle] = {}
        self._lock = new_lock()

    def note(self, graph: Graph) -> None:
        """Registers a net that is about to run for the first time, and gives it any handles restored for it."""
        made: dict[int, str] = {}
        with self._lock:
            for node in (node for node in graph.nodes if node.keeps_handle):
                parts = graph.name, node.op, node.op.site.outputs, [made.get(value) for value in node.inputs]
                identity = made[node.outputs[0]] = hashlib.sha256(repr(parts).encode()).hexdigest()[:32]
                self._identities[node] = identity
                node.last_handle = self._restored.get(identity)

    def in_use(self) -> dict[str, Handle]:
        with self._lock:
            held = [(identity, node.last_handle) for node, identity in self._identities.items()]
            return self._restored | {identity: handle for identity, handle in held if isinstance(handle, Handle)}

    def replace(self, handles: dict[str, Handle]) -> None:
        with self._lock:
            self._restored = handles
            for node, identity in self._identities.items():
                node.last_handle = handles.get(identity)
