"""A stand-in for NumPy that records ONNX nodes, over sizes that stay free. It names none of blobflow's operators."""
