"""The mathematics that Paddle's programs need and Caffe2's nets do not."""
