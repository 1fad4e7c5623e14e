// Crop, resize, flip and normalise a batch in one launch, a thread for each output pixel.
// warp_table.py describes the table, and warp_kernels.py is the same for the host.

enum {
  SOURCE = 0, PITCH = 1, CHANNELS = 2, WINDOW = 3, SIZE = 5, START = 7, EXTENT = 9, FLIP = 11,
  TARGET = 13, ROW_STEP = 14, PIXEL_STEP = 15, CHANNEL_STEP = 16, FIRST_CHANNEL = 17, FILTER = 18,
  VERTICAL_FIRST = 19, COLUMNS = 20
};
enum { ANTIALIASED, LINEAR, AREA, CUBIC, NEAREST, FLOOR };
enum { LANES = 3 };  // channels that share one walk over the taps

// The one source position that stands for output position i.
__device__ int picked(int window, int size, int i, int kind) {
  if (window == size) return i;
  if (kind == FLOOR) return fminf(floorf(i * ((float)window / size)), window - 1);
  const long long twice = (2LL * i + 1) * window;
  if (twice % (2LL * size) || ((long long)window << 20) % size == 0) return twice / (2LL * size);
  const double scale = (double)window / size;  // a tie, which Pillow decides by the rounding of this sum
  double at = scale / 2;
  while (i--) at += scale;
  return at;
}

// The source positions that make up one output position along an axis.
struct Taps {
  int first, stop;
  float centre, radius, most, total;  // the centre is counted from `first`, which keeps it precise
  bool cubic;

  __device__ Taps(const long long* job, int axis, int i) {
    const int window = job[WINDOW + axis], size = job[SIZE + axis], kind = job[FILTER];
    i = job[START + axis] + (job[FLIP + axis] ? job[EXTENT + axis] - 1 - i : i);
    cubic = false, total = 1;
    if (kind >= NEAREST || window == size) {
      first = picked(window, size, i, kind);
      stop = first + 1, centre = 0.5f, radius = most = 1;
      return;
    }
    const float scale = (float)window / size, middle = (i + 0.5f) * scale;
    cubic = kind == CUBIC;
    radius = kind == AREA ? scale / 2 + 0.5f : kind == LINEAR ? 1 : fmaxf(scale, 1) * (cubic ? 2 : 1);
    most = kind == AREA ? fminf(scale, 1) : cubic ? 2 / radius : radius;
    first = fmaxf(0, floorf(middle - radius + 0.5f));
    stop = fminf(ceilf(middle + radius - 0.5f), window);
    centre = (float)((2LL * i + 1) * window - 2LL * size * first) / (2 * size);
    total = 0;
    for (int at = first; at < stop; at++) total += weight(at);
  }

  // For the cubic filter, `most` scales a distance to the filter's own unit.
  __device__ float weight(int at) const {
    const float distance = fabsf(at - first + 0.5f - centre), x = distance * most;
    if (!cubic) return fminf(fmaxf(0, radius - distance), most);
    return x < 1 ? (1.5f * x - 2.5f) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5f : 0;
  }
};

// Like Pillow, it rounds and clips uint8 after each axis.
template <typename Source>
__device__ float finished(float sum, float total) {
  return sizeof(Source) == 1 ? fminf(fmaxf(floorf(sum / total + 0.5f), 0), 255) : sum / total;
}

template <typename Source, typename Target>
__device__ void warp(long long jobs, const long long* table, const float* norms, int norm_rows) {
  for (long long row = blockIdx.y; row < jobs; row += gridDim.y) {
    const long long* job = table + COLUMNS * row;
    const int channels = job[CHANNELS], axis = !job[VERTICAL_FIRST];  // the axis that is filtered first
    const long long inner_step = axis ? channels : job[PITCH], outer_step = axis ? job[PITCH] : channels;
    const unsigned width = job[EXTENT + 1], pixels = job[EXTENT] * width;
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < pixels; i += gridDim.x * blockDim.x) {
      const int y = i / width, x = i % width;
      const Taps inner(job, axis, axis ? x : y), outer(job, !axis, axis ? y : x);
      Target* target = (Target*)job[TARGET] + y * job[ROW_STEP] + x * job[PIXEL_STEP];
      for (int c = 0; c < channels; c += LANES) {
        float sums[LANES] = {};
        for (int v = outer.first; v < outer.stop; v++) {
          const Source* pixel = (const Source*)job[SOURCE] + v * outer_step + inner.first * inner_step + c;
          float line[LANES] = {};
          for (int u = inner.first; u < inner.stop; u++, pixel += inner_step) {
            const float weight = inner.weight(u);
            for (int lane = 0; lane < LANES; lane++)
              if (c + lane < channels) line[lane] = fmaf(weight, pixel[lane], line[lane]);
          }
          const float weight = outer.weight(v);
          for (int lane = 0; lane < LANES; lane++)
            sums[lane] = fmaf(weight, finished<Source>(line[lane], inner.total), sums[lane]);
        }
        for (int lane = 0; lane < LANES; lane++) {
          if (c + lane >= channels) break;
          const float* norm = norms + (norm_rows == 1 ? 0 : 3 * (job[FIRST_CHANNEL] + c + lane));
          float value = (finished<Source>(sums[lane], outer.total) - norm[0]) * norm[1] + norm[2];
          if (sizeof(Target) == 1) value = fminf(fmaxf(value, 0), 255) + 0.5f;
          target[(c + lane) * job[CHANNEL_STEP]] = (Target)value;
        }
      }
    }
  }
}

#define WARP(name, Source, Target)                                                                     \
  extern "C" __global__ void name(long long jobs, const long long* __restrict__ table,                 \
                                  const float* __restrict__ norms, long long norm_rows) {              \
    warp<Source, Target>(jobs, table, norms, norm_rows);                                               \
  }

WARP(warp_uint8_uint8, unsigned char, unsigned char)
WARP(warp_uint8_float32, unsigned char, float)
WARP(warp_float32_uint8, float, unsigned char)
WARP(warp_float32_float32, float, float)
