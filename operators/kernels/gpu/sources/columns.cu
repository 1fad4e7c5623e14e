// Reductions over the middle axis of (outer, length, inner). Threads go along `inner` in x, and `length` in y.
// A tile is blockDim.x neighbouring columns. Loops contain barriers, so all threads of a block run every iteration.

#define EACH_COLUMN                                                                                   \
  for (unsigned across = (inner + blockDim.x - 1) / blockDim.x, tile = blockIdx.x; tile < outer * across; \
       tile += gridDim.x)

#define LOCATE                                                                      \
  const unsigned row = tile / across, column = tile % across * blockDim.x + threadIdx.x; \
  const unsigned first = row * length * inner + column, stop = column < inner ? first + length * inner : 0

#define DOWN(i) _Pragma("unroll 4") for (unsigned i = first + threadIdx.y * inner; i < stop; i += blockDim.y * inner)

// Writes the softmax of a column of x to y, and leaves its maximum in `peak` and its denominator in `sum`.
#define SOFTMAX_INTO(y)                      \
  float peak = -INFINITY, sum = 0;           \
  DOWN(i) peak = larger(peak, x[i]);         \
  peak = down_block(peak, true);             \
  DOWN(i) sum += expf((float)x[i] - peak);   \
  sum = down_block(sum, false);              \
  DOWN(i) y[i] = expf((float)x[i] - peak) / sum

KERNEL pool_all(const T* __restrict__ x, T* __restrict__ y, int is_max, int outer, int length, int inner) {
  EACH_COLUMN {
    LOCATE;
    float result = is_max ? -INFINITY : 0;
    DOWN(i) result = is_max ? larger(result, x[i]) : result + (float)x[i];
    result = down_block(result, is_max);
    if (stop && !threadIdx.y) y[row * inner + column] = is_max ? result : result / length;
  }
}

KERNEL softmax(const T* __restrict__ x, T* __restrict__ y, int outer, int length, int inner) {
  EACH_COLUMN {
    LOCATE;
    SOFTMAX_INTO(y);
  }
}

KERNEL instance_norm(const T* __restrict__ x, const float* __restrict__ scale, const float* __restrict__ bias,
                     T* __restrict__ y, int channels, float epsilon, int outer, int length, int inner) {
  EACH_COLUMN {
    LOCATE;
    float sum = 0, squares = 0;
    DOWN(i) sum += (float)x[i];
    const float mean = down_block(sum, false) / length;
    DOWN(i) squares += ((float)x[i] - mean) * ((float)x[i] - mean);
    const unsigned channel = (row * inner + column) % channels;
    const float factor = scale[channel] / sqrtf(down_block(squares, false) / length + epsilon), shift = bias[channel];
    DOWN(i) y[i] = ((float)x[i] - mean) * factor + shift;
  }
}

KERNEL sum_columns(const T* __restrict__ x, T* __restrict__ y, int outer, int length, int inner) {
  EACH_COLUMN {
    LOCATE;
    float sum = 0;
    DOWN(i) sum += (float)x[i];
    sum = down_block(sum, false);
    if (stop && !threadIdx.y) y[row * inner + column] = sum;
  }
}

// A column holds the classes of one sample, and `inner` is 1. Each column writes its share of the loss.
KERNEL softmax_loss(const T* __restrict__ x, const int* __restrict__ labels, T* __restrict__ p,
                    float* __restrict__ losses, float share, int outer, int length, int inner) {
  EACH_COLUMN {
    LOCATE;
    SOFTMAX_INTO(p);
    if (!threadIdx.y) losses[row] = (logf(sum) - ((float)x[first + labels[row]] - peak)) * share;
  }
}

KERNEL softmax_loss_gradient(const int* __restrict__ labels, const T* __restrict__ p, const T* __restrict__ dloss,
                             T* __restrict__ dx, int size, int classes, float share) {
  EACH(i, size) dx[i] = ((float)p[i] - (i % classes == labels[i / classes])) * ((float)*dloss * share);
}
