"""The compiler: from a NetDef to optimised segments, which `runtime/execute/program.py` drives and runs.

- `graph.py` builds the net's operators and puts its blobs in SSA form.
- `passes/` infers each value's dtype, shape and device, and finds constants and dead operators.
- `rewrites/` optimises one segment (a stretch of the net whose shapes are all known): it selects tuned kernels, fuses
  operators and plans memory.
"""
