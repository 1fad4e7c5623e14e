// Crop, resize, flip and normalise a batch in one launch, a thread for each output pixel.
// warp_table.py describes the table, and warp_kernels.py is the same for the host.

enum {
  SOURCE = 0, PITCH = 1, CHANNELS = 2, WINDOW = 3, SIZE = 5, START = 7, EXTENT = 9, FLIP = 11,
  TARGET = 13, ROW_STEP = 14, PIXEL_STEP = 15, CHANNEL_STEP = 16, FIRST_CHANNEL = 17, COLUMNS = 18
};
enum { ANTIALIASED, LINEAR, AREA, NEAREST };
enum { LANES = 3 };  // channels that share one walk over the taps

// The source positions that make up one output position along an axis.
struct Taps {
  int first, stop;
  float centre, radius, most;

  __device__ Taps(const long long* job, int axis, int i, int kind) {
    const int window = job[WINDOW + axis], size = job[SIZE + axis];
    i = job[START + axis] + (job[FLIP + axis] ? job[EXTENT + axis] - 1 - i : i);
    if (kind == NEAREST || window == size) {
      first = window == size ? i : (2LL * i + 1) * window / (2LL * size);
      stop = first + 1, centre = first + 0.5f, radius = most = 1;
      return;
    }
    const float scale = (float)window / size;
    centre = (i + 0.5f) * scale;
    radius = kind == AREA ? scale / 2 + 0.5f : kind == ANTIALIASED ? fmaxf(scale, 1) : 1;
    most = kind == AREA ? fminf(scale, 1) : radius;
    first = fmaxf(0, floorf(centre - radius + 0.5f));
    stop = ceilf(centre + radius - 0.5f);
    stop = stop < window ? stop : window;
  }

  __device__ float weight(int at) const { return fminf(fmaxf(0, radius - fabsf(at + 0.5f - centre)), most); }
};

template <typename Source, typename Target>
__device__ void warp(long long jobs, const long long* table, int kind, const float* norms, int norm_rows) {
  for (long long row = blockIdx.y; row < jobs; row += gridDim.y) {
    const long long* job = table + COLUMNS * row;
    const int channels = job[CHANNELS];
    const unsigned width = job[EXTENT + 1], pixels = job[EXTENT] * width;
    for (unsigned i = blockIdx.x * blockDim.x + threadIdx.x; i < pixels; i += gridDim.x * blockDim.x) {
      const int y = i / width, x = i % width;
      const Taps down(job, 0, y, kind), across(job, 1, x, kind);
      Target* target = (Target*)job[TARGET] + y * job[ROW_STEP] + x * job[PIXEL_STEP];
      for (int c = 0; c < channels; c += LANES) {
        float sums[LANES] = {}, total = 0;
        for (int v = down.first; v < down.stop; v++) {
          const Source* pixel = (const Source*)job[SOURCE] + v * job[PITCH] + (long long)across.first * channels + c;
          const float vertical = down.weight(v);
          for (int u = across.first; u < across.stop; u++, pixel += channels) {
            const float weight = vertical * across.weight(u);
            total += weight;
            for (int lane = 0; lane < LANES; lane++)
              if (c + lane < channels) sums[lane] = fmaf(weight, pixel[lane], sums[lane]);
          }
        }
        for (int lane = 0; lane < LANES; lane++) {
          if (c + lane >= channels) break;
          const float* norm = norms + (norm_rows == 1 ? 0 : 3 * (job[FIRST_CHANNEL] + c + lane));
          float value = sums[lane] / total;
          if (sizeof(Source) == 1) value = floorf(value + 0.5f);
          value = (value - norm[0]) * norm[1] + norm[2];
          if (sizeof(Target) == 1) value = fminf(fmaxf(value, 0), 255) + 0.5f;
          target[(c + lane) * job[CHANNEL_STEP]] = (Target)value;
        }
      }
    }
  }
}

#define WARP(name, Source, Target)                                                                     \
  extern "C" __global__ void name(long long jobs, const long long* __restrict__ table, long long kind, \
                                  const float* __restrict__ norms, long long norm_rows) {              \
    warp<Source, Target>(jobs, table, kind, norms, norm_rows);                                         \
  }

WARP(warp_uint8_uint8, unsigned char, unsigned char)
WARP(warp_uint8_float32, unsigned char, float)
WARP(warp_float32_uint8, float, unsigned char)
WARP(warp_float32_float32, float, float)
