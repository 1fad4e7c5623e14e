// Kernels with a thread for each pack (V elements, moved in one access) of the output.

// y[n, row, column] = x[n, row, column] * scale[n], where x has any strides and y may have more columns, of zeros.
template <typename In>
__device__ inline void relay_from(const In* x, const float* scale, Pack* y, int size, int rows, int packs, int columns,
                                  int n_stride, int row_stride, int column_stride) {
  EACH(i, size) {
    const unsigned line = i / packs, n = line / rows, first = i % packs * V;
    const In* source = x + n * n_stride + line % rows * row_stride;
    const float factor = scale ? scale[n] : 1;
    Pack out;
    LANES(v) out.at[v] = first + v < columns ? (float)source[(first + v) * column_stride] * factor : 0;
    y[i] = out;
  }
}

// x holds T if `is_narrow`, and otherwise float.
KERNEL relay(const void* __restrict__ x, int is_narrow, const float* __restrict__ scale, Pack* __restrict__ y, int size,
             int rows, int packs, int columns, int n_stride, int row_stride, int column_stride) {
  if (is_narrow) {
    relay_from((const T*)x, scale, y, size, rows, packs, columns, n_stride, row_stride, column_stride);
  } else {
    relay_from((const float*)x, scale, y, size, rows, packs, columns, n_stride, row_stride, column_stride);
  }
}

// An epilogue in place, on (outer, channels, inner). A pack lies along `inner`, or if that is 1 along the channels.
KERNEL finish(Pack* __restrict__ y, const float* __restrict__ scale, const T* __restrict__ bias,
              const Pack* __restrict__ residual, int size, int channels, int inner, float low, float high) {
  EACH(i, size) {
    const unsigned first = i * V / inner % channels;
    Pack out = y[i], added = {};
    if (residual) added = residual[i];
    LANES(v) {
      const unsigned channel = inner == 1 ? first + v : first;
      const float scaled = scale ? (float)out.at[v] * scale[channel] : (float)out.at[v];
      out.at[v] = clamped(scaled + (float)bias[channel] + (float)added.at[v], low, high);
    }
    y[i] = out;
  }
}

// Rows of `width` packs go into rows of `whole` packs, from `start` on.
KERNEL place(const Pack* __restrict__ x, Pack* __restrict__ y, int size, int width, int whole, int start) {
  EACH(i, size) y[i / width * whole + start + i % width] = x[i];
}

// A bias of (batch, heads, queries, keys) from a mask with any strides. Finite numbers are clamped, and so stay finite.
KERNEL attention_bias(const float* __restrict__ x, T* __restrict__ y, int size, int heads, int queries, int keys,
                      int batch_stride, int head_stride, int query_stride, int key_stride, float largest) {
  EACH(i, size) {
    const unsigned row = i / keys, plane = row / queries;
    const float* matrix = x + plane / heads * batch_stride + plane % heads * head_stride;
    const float value = matrix[row % queries * query_stride + i % keys * key_stride];
    y[i] = fabsf(value) == INFINITY ? value : clamped(value, -largest, largest);
  }
}
