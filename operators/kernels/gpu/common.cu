// Precedes every other source here, after these macros: T, the type in memory, and V, how many go in one access.
// Arithmetic is in float. Every loop strides over the grid, so each kernel also works as one thread of plain C++.

#ifdef __CUDACC__
struct Half {  // cuda_fp16.h takes longer to compile than all the kernels do
  unsigned short bits;
  Half() = default;
  __device__ Half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  __device__ operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};
#define INFINITY __int_as_float(0x7f800000)
#else
typedef _Float16 Half;
#endif

#define KERNEL extern "C" __global__ void
#define EACH(i, count) \
  for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += gridDim.x * blockDim.x)
#define LANES(v) _Pragma("unroll") for (int v = 0; v < V; v++)

struct alignas(sizeof(T) * V) Pack {
  T at[V];
};

// As in NumPy, a NaN wins.
__device__ inline float larger(float a, float b) { return a < b || b != b ? b : a; }
__device__ inline float clamped(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// The sum or maximum over the threads of a block that share threadIdx.x. blockDim.y is a power of two.
__device__ inline float down_block(float value, bool is_max) {
  __shared__ float partial[1024];
  float* mine = partial + threadIdx.y * blockDim.x + threadIdx.x;
  __syncthreads();
  *mine = value;
  for (unsigned half = blockDim.y / 2; half; half /= 2) {
    __syncthreads();
    if (threadIdx.y < half) *mine = is_max ? larger(*mine, mine[half * blockDim.x]) : *mine + mine[half * blockDim.x];
  }
  __syncthreads();
  return partial[threadIdx.x];
}
