"""The handles that nets make and read themselves. Two nets may keep theirs under one name, so blobs miss some."""

import hashlib
from weakref import WeakKeyDictionary

from blobflow.runtime.compile.graph import Graph, Node
from blobflow.runtime.ir.values import Handle
from blobflow.runtime.threads.forks import new_lock


class OwnHandles:
    """Each is known by its operator's identity, which is the same in every process."""

    def __init__(self) -> None:
        self._identities: WeakKeyDictionary[Node, str] = WeakKeyDictionary()
        self._restored: dict[str, Handle] = {}
        self._lock = new_lock()

    def note(self, graph: Graph) -> None:
        """For a net that is about to run for the first time: it takes up what was restored for it."""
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
