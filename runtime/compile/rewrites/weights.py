"""Hoists the work that depends only on weights, such as packing, so that it is redone only when a weight is fed."""

from collections.abc import Hashable

from blobflow.runtime.compile.rewrites.block import Block, Call


def fold_weights(block: Block) -> None:
    """Gives a cache key to each invariant call that leads to a call with a key, and moves those calls to the front.

    The net does not mark its weights: an invariant input may also be data that is fed anew for each run. So a value
    counts as a weight only if it reaches a call that an earlier rewrite gave a key.
    """
    invariant = block.from_invariants()
    needed: set[int] = set()
    for call in reversed(block.calls):
        if not invariant.issuperset(call.outputs) or not call.outputs or "weights" in block.without:
            call.key = None
        elif call.key is not None or not needed.isdisjoint(call.outputs):
            call.key = call.key or _key(block, call)
            needed.update(call.inputs)
    block.calls.sort(key=lambda call: call.key is None)


def _key(block: Block, call: Call) -> Hashable:
    """Returns a cache key that is equal in every segment, so that the results for a new shape replace the old.

    It cannot hold the Node, since a rewrite makes new nodes for each segment.
    """
    work = tuple((node.index, repr(node.op)) for node in (call.node, *call.merged))
    # A copy between devices has its consumer's node, and one consumer may need several copies.
    place = call.outputs if call.placement else call.inputs[:1]
    return work, place, len(call.outputs), call.device, call.is_copy and block.spec(call.outputs[0]).device
