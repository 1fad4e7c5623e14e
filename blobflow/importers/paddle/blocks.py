"""The structure of a program: the blocks that its operators own, and the variables that they touch."""

from collections.abc import Iterator, Sequence

from blobflow.importers.paddle.attributes import BLOCK, BLOCKS
from blobflow.importers.pruning import Access
from blobflow.proto.errors import DataError, NetError
from blobflow.proto.limits import MAX_NESTING
from blobflow.proto.paddle_pb2 import OpDesc, ProgramDesc


def variables_in(slots: Sequence[OpDesc.Var]) -> list[str]:
    return [name for slot in slots for name in slot.arguments]


def names_in(program: ProgramDesc) -> Iterator[str]:
    for block in program.blocks:
        yield from (variable.name for variable in block.vars)
        for op in block.ops:
            yield from (op.type, *(attribute.name for attribute in op.attrs))
            yield from (name for slot in (*op.inputs, *op.outputs) for name in (slot.parameter, *slot.arguments))


def blocks_of(op: OpDesc) -> list[int]:
    """Returns the blocks that an operator runs. Of a list, the first is the forward pass."""
    listed = [index for attribute in op.attrs if attribute.type == BLOCKS for index in attribute.blocks_idx[:1]]
    return [attribute.block_idx for attribute in op.attrs if attribute.type == BLOCK] + listed


def check_blocks(program: ProgramDesc) -> None:
    """Checks that the blocks that can run form a tree, within the limit on nesting."""
    level, seen = [0], {0}
    for _ in range(MAX_NESTING + 1):
        level = [inner for index in level for op in program.blocks[index].ops for inner in blocks_of(op)]
        for index in level:
            if index in seen or not 0 < index < len(program.blocks):
                raise DataError(f"it is damaged: block {index} does not exist, or belongs to two operators")
            seen.add(index)
    if level:
        raise NetError(f"its blocks are nested deeper than the limit of {MAX_NESTING}")


def ops_within(program: ProgramDesc, op: OpDesc) -> Iterator[OpDesc]:
    """Yields the operators of an operator's blocks, at any depth."""
    for index in blocks_of(op):
        for inner in program.blocks[index].ops:
            yield inner
            yield from ops_within(program, inner)


def access(program: ProgramDesc, op: OpDesc) -> Access:
    ops = [op, *ops_within(program, op)]
    reads = [name for each in ops for name in variables_in(each.inputs)]
    reads += [name for each in ops for given in each.attrs for name in (given.var_name, *given.vars_name) if name]
    writes = [name for each in ops for name in variables_in(each.outputs)]
    return Access(reads + writes if len(ops) > 1 or op.type == "write_to_array" else reads, writes)
