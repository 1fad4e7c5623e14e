"""`./run gpu`: the GPU tests and benchmarks, each step in a process of its own."""
