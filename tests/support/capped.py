"""Calls a test's function in a process of its own, with little memory to spare and a bound on its CPU time."""

import inspect
import json
import os
import resource
import runpy
import signal
import sys
from pathlib import Path

from support.processes import in_new_process

SPARE_BYTES = 1 << 30
CPU_SECONDS = 30  # for each attempt. It detects a hang, and measures nothing


def outcomes(attempts, folder):
    """What each of the calls that `attempts()` yields with a name comes to: "ok", or its error's type and text."""
    code = ["-m", "support.capped", inspect.getfile(attempts), attempts.__name__, str(folder)]
    return dict(map(json.loads, in_new_process(code, OPENBLAS_NUM_THREADS="1", MALLOC_ARENA_MAX="2").splitlines()))


def too_slow(*details):
    raise TimeoutError("it takes too long")


def main(file, function, folder):
    import blobflow as bf

    attempts = runpy.run_path(file)[function]
    os.chdir(folder)
    signal.signal(signal.SIGVTALRM, too_slow)
    _, hard = resource.getrlimit(resource.RLIMIT_AS)
    for name, attempt in attempts():
        in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + SPARE_BYTES, hard))
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            attempt()
            outcome = "ok"
        except Exception as error:
            outcome = f"{'refused' if isinstance(error, bf.Error) else type(error).__name__}: {error}"
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        print(json.dumps([name, outcome]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
