// Sliding windows over images of shape (planes, height, width, depth), with the depth counted in packs.
// With channels last a plane is a sample. With channels first it is one channel of a sample, and the depth is 1.

#define WINDOW                                                                                                  \
  int height, int width, int kernel_h, int kernel_w, int stride_h, int stride_w, int dilation_h, int dilation_w, \
      int top, int left, int out_h, int out_w, int depth

#define LOCATE(i)                                                                                         \
  const unsigned d = i % depth, cell = i / depth, line = cell / out_w, plane = line / out_h;              \
  const int first_h = (int)(line % out_h) * stride_h - top, first_w = (int)(cell % out_w) * stride_w - left; \
  const Pack* image = x + plane * height * width * depth + d

#define TAPS(tap, h, w)                                                                            \
  for (int r = 0, h = first_h; r < kernel_h; r++, h += dilation_h)                                 \
    for (int s = 0, w = first_w, tap = r * kernel_w; s < kernel_w; s++, w += dilation_w, tap++)    \
      if (h >= 0 && h < height && w >= 0 && w < width)

// An average divides by `divisor`, or if that is 0 by the number of cells inside the image.
KERNEL pool(const Pack* __restrict__ x, Pack* __restrict__ y, int size, WINDOW, int is_max, int divisor) {
  EACH(i, size) {
    LOCATE(i);
    float result[V];
    LANES(v) result[v] = is_max ? -INFINITY : 0;
    int inside = 0;
    TAPS(tap, h, w) {
      const Pack in = image[(h * width + w) * depth];
      LANES(v) result[v] = is_max ? larger(result[v], in.at[v]) : result[v] + (float)in.at[v];
      inside++;
    }
    const float count = divisor ? divisor : inside ? inside : 1;
    Pack out;
    LANES(v) out.at[v] = is_max ? result[v] : result[v] / count;
    y[i] = out;
  }
}

// The filters are (taps, channels). A sample has `planes` planes.
KERNEL depthwise(const Pack* __restrict__ x, const Pack* __restrict__ filters, const Pack* __restrict__ bias,
                 const Pack* __restrict__ residual, Pack* __restrict__ y, int size, WINDOW, int planes, float low,
                 float high) {
  EACH(i, size) {
    LOCATE(i);
    const unsigned channel = planes == 1 ? d : plane % planes;
    float sum[V] = {};
    TAPS(tap, h, w) {
      const Pack in = image[(h * width + w) * depth], weight = filters[tap * planes * depth + channel];
      LANES(v) sum[v] += (float)in.at[v] * (float)weight.at[v];
    }
    Pack out = bias[channel];
    LANES(v) sum[v] += (float)out.at[v];
    if (residual) {
      out = residual[i];
      LANES(v) sum[v] += (float)out.at[v];
    }
    LANES(v) out.at[v] = clamped(sum[v], low, high);
    y[i] = out;
  }
}

// The gradients take single elements. Each cell of the image gathers from its windows, so sums have a fixed order.
#define LOCATE_CELL(i)                                                          \
  const unsigned d = i % depth, cell = i / depth, plane = cell / width / height; \
  const int h = cell / width % height, w = cell % width

#define WINDOWS_OVER(tap, line, column)                                                           \
  for (int r = 0, down = h + top, line; r < kernel_h && down >= 0; r++, down -= dilation_h)       \
    if (line = down / stride_h, line * stride_h == down && line < out_h)                          \
      for (int s = 0, across = w + left, tap = r * kernel_w, column; s < kernel_w && across >= 0; \
           s++, tap++, across -= dilation_w)                                                      \
        if (column = across / stride_w, column * stride_w == across && column < out_w)

__device__ inline int overlap(int first, int length, int size) {
  return (first + length < size ? first + length : size) - (first > 0 ? first : 0);
}

KERNEL unpool(const T* __restrict__ x, const T* __restrict__ y, const T* __restrict__ dy, T* __restrict__ dx, int size,
              WINDOW, int is_max, int divisor) {
  EACH(i, size) {
    LOCATE_CELL(i);
    float sum = 0;
    WINDOWS_OVER(tap, line, column) {
      const unsigned at = ((plane * out_h + line) * out_w + column) * depth + d;
      const int inside =
          overlap(line * stride_h - top, kernel_h, height) * overlap(column * stride_w - left, kernel_w, width);
      if (!is_max) sum += (float)dy[at] / (divisor ? divisor : inside);
      else if ((float)x[i] == (float)y[at]) sum += (float)dy[at];
    }
    dx[i] = sum;
  }
}

// The im2col columns are (planes, taps, out_h, out_w), and the depth is 1.
KERNEL unfold(const T* __restrict__ x, T* __restrict__ columns, int size, WINDOW) {
  EACH(i, size) {
    const unsigned line = i / out_w, tap = line / out_h, row = tap / kernel_w, plane = row / kernel_h;
    const int h = (int)(line % out_h * stride_h + row % kernel_h * dilation_h) - top;
    const int w = (int)(i % out_w * stride_w + tap % kernel_w * dilation_w) - left;
    columns[i] = h >= 0 && h < height && w >= 0 && w < width ? (float)x[(plane * height + h) * width + w] : 0.f;
  }
}

KERNEL fold(const T* __restrict__ columns, T* __restrict__ x, int size, WINDOW) {
  EACH(i, size) {
    LOCATE_CELL(i);
    float sum = 0;
    WINDOWS_OVER(tap, line, column) {
      sum += (float)columns[((plane * kernel_h * kernel_w + tap) * out_h + line) * out_w + column + d];
    }
    x[i] = sum;
  }
}
