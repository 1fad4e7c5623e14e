import numpy as np
import pytest

from blobflow.runtime.jit.decorators import inlined, jit
from blobflow.runtime.jit.memory_kernels import store


def store_element(target, index, itemsize, value):
    address = target + index * itemsize
    if itemsize == 1:
        store(address, np.uint8(value))
    elif itemsize == 4:
        store(address, np.int32(value))
    else:
        store(address, np.int64(value))


@pytest.mark.parametrize("decorator", [inlined, jit])
def test_a_store_through_a_callee_is_kept_where_its_offset_turns_out_to_be_zero(decorator):
    callee = decorator(store_element)
    caller = jit(lambda target, itemsize, zero, value: callee(target, zero * 0, itemsize, value))
    cell = np.zeros(1, np.int32)
    caller(cell.ctypes.data, 4, 1, 77)
    assert cell[0] == 77
