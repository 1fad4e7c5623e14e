"""Scripts that time Caffe2 and export Paddle models, each run by an interpreter that has that package."""
