"""Tuned kernels: faster implementations of operators, which are tested against the operators' plain `run`.

An operator's `tuned` method imports its family's module from `cpu/` or `gpu/`, and calls `choose(op, request)` there.
That returns a `Kernel` (see `runtime/op/tuning.py`), or None to keep the plain one.
"""
