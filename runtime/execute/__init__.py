"""The executors: `Interpreter` runs a graph operator by operator, and `Program` compiles it and is tested against it.

Both run steps (`steps.py`, and `lowering.py` for rewritten calls) over an environment that holds each SSA value.
`capture.py` and `replay.py` turn GPU steps into CUDA graphs.
"""
