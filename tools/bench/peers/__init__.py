"""Scripts that time Caffe2 and Paddle, each run by an interpreter that has that package."""
