"""Folds the work that depends on weights alone. It is done again only when one of them is fed again."""

from blobflow.runtime.rewrites.block import Block


def fold_weights(block: Block) -> None:
    """Weights are told from data by their use: they lead to a call that has a key."""
    steady = block.from_steady()
    needed: set[int] = set()
    for call in reversed(block.calls):
        if not steady.issuperset(call.outputs) or not call.outputs or "weights" in block.without:
            call.key = None
        elif call.key is not None or not needed.isdisjoint(call.outputs):
            # A copy has its consumer's node, and one consumer may have several.
            place = call.outputs[0] if call.placement else call.inputs[0] if call.inputs else None
            call.key = call.key or (call.node, place, call.device, call.crosses and block.spec(call.outputs[0]).device)
            needed.update(call.inputs)
    block.calls.sort(key=lambda call: call.key is None)
