"""The types in which a GPU's kernels may hold a float32 tensor, and the conversions between them."""

import enum
from typing import Any

import numpy as np

from blobflow.runtime.devices.base import Device
from blobflow.runtime.devices.gpu import Gpu
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.values import Array

_THREADS, _MAX_BLOCKS = 256, 1 << 12

# CUDA's own headers for these types take longer to compile than all the kernels do.
STORAGE_TYPES = """
#ifdef __CUDACC__
struct Half {
  unsigned short bits;
  Half() = default;
  __device__ Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
#else
typedef _Float16 Half;
#endif

// The upper half of a float, rounded to nearest even. Rounding alone could turn a NaN into an infinity or a zero.
struct Bfloat16 {
  unsigned short bits;
  Bfloat16() = default;
  __device__ Bfloat16(float x) {
    unsigned word;
    memcpy(&word, &x, 4);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  __device__ operator float() const {
    const unsigned word = (unsigned)bits << 16;
    float x;
    memcpy(&x, &word, 4);
    return x;
  }
};
"""

_CONVERT = """
extern "C" __global__ void convert(const {0}* __restrict__ x, {1}* __restrict__ y, long long size) {{
  const long long stride = (long long)gridDim.x * blockDim.x;
#pragma unroll 4
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += stride) y[i] = (float)x[i];
}}
"""


class Storage(enum.Enum):
    """A storage type, whose value is the dtype of its arrays. NumPy has no bfloat16, so that is held as its bits."""

    FLOAT32 = np.dtype(np.float32)
    FLOAT16 = np.dtype(np.float16)
    BFLOAT16 = np.dtype(np.uint16)

    @property
    def dtype(self) -> DType:
        dtype: DType = self.value
        return dtype

    @property
    def c_type(self) -> str:
        return {"FLOAT32": "float", "FLOAT16": "Half", "BFLOAT16": "Bfloat16"}[self.name]


def conversion_source(source: Storage, target: Storage) -> str:
    return STORAGE_TYPES + _CONVERT.format(source.c_type, target.c_type)


def converted(device: Device, array: Array, target: Storage) -> Array:
    """Returns a contiguous copy of an array of any storage type in the `target` type."""
    source = Storage(array.dtype)
    if Storage.BFLOAT16 not in (source, target):
        return array.astype(target.dtype, order="C")
    assert isinstance(device, Gpu)
    result: Any = device.xp.empty(array.shape, target.dtype)
    arguments = array if array.flags.c_contiguous else array.copy(order="C"), result, np.int64(array.size)
    blocks = min(_MAX_BLOCKS, -(-array.size // _THREADS))
    device.cuda_kernel(conversion_source(source, target), "convert")((blocks,), (_THREADS,), arguments)
    return result  # type: ignore[no-any-return]
