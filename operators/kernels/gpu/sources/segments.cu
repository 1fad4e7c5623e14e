// `plan` holds the offsets of the segments, and then, if `is_sparse`, the indices of the rows. `weights` may be null.
KERNEL reduce_segments(const T* __restrict__ x, const float* __restrict__ weights, const long long* __restrict__ plan,
                       T* __restrict__ y, int size, int width, int is_sparse, int is_mean, int is_max) {
  const long long* indices = plan + size / width + 1;
  EACH(i, size) {
    const long long first = plan[i / width], stop = plan[i / width + 1];
    float result = is_max && first < stop ? -INFINITY : 0;
    for (long long k = first; k < stop; k++) {
      const float value = x[(is_sparse ? indices[k] : k) * width + i % width];
      result = is_max ? larger(result, value) : result + (weights ? value * weights[k] : value);
    }
    y[i] = is_mean && first < stop ? result / (stop - first) : result;
  }
}
