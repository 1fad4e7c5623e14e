// Local response normalisation of (outer, channels, inner). `scales` may be null.
KERNEL lrn(const T* __restrict__ x, T* __restrict__ y, T* __restrict__ scales, int size, int channels, int inner,
           int span, float weight, float bias, float beta) {
  EACH(i, size) {
    const int channel = i / inner % channels;
    float squares = 0;
    for (int step = -((span - 1) / 2); step <= span / 2; step++) {
      if (channel + step >= 0 && channel + step < channels) {
        const float near = x[(int)i + step * inner];
        squares += near * near;
      }
    }
    const float scale = squares * weight + bias;
    y[i] = (float)x[i] * powf(scale, -beta);
    if (scales) scales[i] = scale;
  }
}
