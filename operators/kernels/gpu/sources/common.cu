// Precedes every other source here, after the storage types and two macros: T, the type in memory, and V, how many
// go in one access.
// Arithmetic is in float. Every loop strides over the grid, so each kernel also works as one thread of plain C++.

#ifdef __CUDACC__
#define INFINITY __int_as_float(0x7f800000)
// It is never contracted with a sum, so it rounds alike wherever it is repeated.
__device__ inline float product(float a, float b) { return __fmul_rn(a, b); }
#else
#define __launch_bounds__(threads, blocks)
inline float product(float a, float b) { return a * b; }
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
