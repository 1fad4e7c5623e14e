"""Folds the work that depends on weights alone. It is done again only when one of them is fed again."""

from collections.abc import Hashable

from blobflow.runtime.compile.rewrites.block import Block, Call


def fold_weights(block: Block) -> None:
    """Weights are told from data by their use: they lead to a call that has a key."""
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
    """The same in every segment, so that a new shape's results replace the last. A rewrite's own node is not."""
    work = tuple((node.index, repr(node.op)) for node in (call.node, *call.merged))
    # A copy has its consumer's node, and one consumer may have several.
    place = call.outputs if call.placement else call.inputs[:1]
    return work, place, len(call.outputs), call.device, call.crosses and block.spec(call.outputs[0]).device
