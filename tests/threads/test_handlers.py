"""No loop on the data path lets Ctrl-C skip its function's handlers, as `runtime/threads/interrupts.py` explains."""

import dis
import sys
from types import CodeType

import pytest

from support.processes import ROOT

# Their handlers only suppress or convert an ordinary error, or run where no signal lands, or in a copied context.
HARMLESS = {"as_array", "_without_cycles", "_produce", "_with_step"}


def functions(code):
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from functions(constant)


def has_unguarded_jump(code):
    """Whether a jump back has no handler, though the loop that it ends is under a `with` or a `try`."""
    operations = {instruction.offset: instruction for instruction in dis.get_instructions(code)}
    entries = dis.Bytecode(code).exception_entries

    def is_guarded(offset):
        target = next((entry.target for entry in entries if entry.start <= offset < entry.end), None)
        # The interpreter's own handlers, for comprehensions and generators, start in another way.
        return target is not None and (operations[target].opname == "PUSH_EXC_INFO" or is_guarded(target))

    jumps = [instruction for instruction in operations.values() if instruction.opname == "JUMP_BACKWARD"]
    return any(is_guarded(jump.argval) and not is_guarded(jump.offset) for jump in jumps)


def unguarded(source):
    return {code.co_name for code in functions(compile(source, "", "exec")) if has_unguarded_jump(code)}


@pytest.mark.skipif(sys.version_info < (3, 13), reason="before 3.13, the jump's own handler is not the one that counts")
def test_every_loop_under_a_handler_is_covered_by_it():
    files = [
        *ROOT.glob("runtime/**/*.py"),
        *(file for folder in (".", "loader", "queues", "sampling") for file in ROOT.glob(f"readers/{folder}/*.py")),
        *(ROOT / f"blobflow/streaming/{name}.py" for name in ("stream", "iteration")),
    ]
    found = {str(file.relative_to(ROOT)): unguarded(file.read_text()) - HARMLESS for file in files}
    assert {file: names for file, names in found.items() if names} == {}
