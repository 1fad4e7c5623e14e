"""Changes to the operators that a Net already has, which a backward pass needs."""

from collections.abc import Mapping, Sequence

from blobflow.builder.net import Net
from blobflow.proto import NetDef, OpDef
from blobflow.runtime.folder import Folder
from blobflow.runtime.spec import Spec


def as_written(net: Net) -> tuple[NetDef, dict[str, Spec], Folder]:
    """Every operator, also the copies that `to_proto` leaves out; the inputs' specs; and where paths start."""
    proto = NetDef()
    proto.CopyFrom(net.to_proto())
    del proto.op[:]
    proto.op.extend(net._ops)
    return proto, dict(net._inputs), net._folder


def revise(net: Net, ops: Sequence[OpDef], positions: Sequence[int], specs: Mapping[str, Spec]) -> None:
    """Replaces the operators by checked ones that leave the old blobs as they were. `positions` finds the old ones."""
    net._ops[:] = ops
    net._undone = {positions[index] for index in net._undone}
    net._unread_copies = {blob: positions[index] for blob, index in net._unread_copies.items()}
    for name in (name for op in ops for name in op.output if name not in net):
        net._write(name, specs[name])
    net._proto = None
