"""Records that are a TensorProtos or a Caffe Datum, and what `bf.Writer` adds to them."""
