// Each row of the table is a target address, a source address and a size in bytes.

template <typename Word>
__device__ void copy_words(const long long* job) {
  Word* target = (Word*)job[0];
  const Word* source = (const Word*)job[1];
  const long long count = job[2] / sizeof(Word), stride = (long long)gridDim.x * blockDim.x;
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) target[i] = source[i];
}

extern "C" __global__ void gather(long long jobs, const long long* __restrict__ table) {
  for (long long row = blockIdx.y; row < jobs; row += gridDim.y) {
    const long long* job = table + 3 * row;
    if ((job[0] | job[1] | job[2]) % 8) {
      copy_words<unsigned char>(job);
    } else {
      copy_words<unsigned long long>(job);
    }
  }
}
