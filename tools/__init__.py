"""The command and the benchmarks."""
