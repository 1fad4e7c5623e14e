"""The CPU backend: traces operators' plain kernels, fuses the result into a few general kernels, and launches them.

tracing.py -> scheduling.py -> tiling.py and bands.py -> launch_list.py, which thread_pool.py walks in one native call.
"""
