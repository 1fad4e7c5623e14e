"""The process of the tests' step of `./run gpu`. Its arguments are passed on to pytest."""

import importlib
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from blobflow.runtime.transforms.sample_context import default_threads
from blobflow.tools.bench.gpu.steps import record
from blobflow.tools.bench.gpu_access import require_gpu
from blobflow.tools.bench.harness import Figure, Skip, failure

_TARGET = "tests"
_TEST_SECONDS = 90  # a test may have to compile its kernels
_COUNT_EVERY = 250  # tests between two progress figures
_MOST_FAILURES_LISTED = 12  # failures reported as figures; the log has all of them
_GPU_BYTES_PER_WORKER = 2 << 30


class Progress:
    """A pytest plugin that saves failures and counts as they come. pytest's own report is lost if it is stopped."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.passed and report.when != "call":
            return
        self.counts[report.outcome] += 1
        if report.failed:
            print(f"\nFAILED {report.nodeid}\n{report.longreprtext}", flush=True)
            if self.counts["failed"] <= _MOST_FAILURES_LISTED:
                record(failure(_TARGET, report.nodeid.removeprefix("tests/")[:66], "see the log"))
        if self.counts.total() % _COUNT_EVERY == 0:
            self.record_counts(" so far")

    def record_counts(self, remark: str = "") -> None:
        others = f"{self.counts['failed']} failed and {self.counts['skipped']} skipped{remark}"
        record(Figure(_TARGET, "GPU tests passed", self.counts["passed"], goal=others))


def main(arguments: Sequence[str]) -> int:
    try:
        gpu = require_gpu()
    except Skip as skip:  # pytest would skip every test, and succeed
        record(failure(_TARGET, "GPU tests", str(skip)))
        return 1
    progress, workers = Progress(), max(1, min(default_threads(), gpu.memory_bytes // _GPU_BYTES_PER_WORKER))
    options = ["-m", "gpu", "-q", "-rs", "--tb=short", "--no-header", "--durations=10", f"--timeout={_TEST_SECONDS}"]
    options += ["-n", str(workers), "--continue-on-collection-errors"]
    status = importlib.import_module("pytest").main([*options, *arguments], plugins=[progress])
    progress.record_counts()
    return int(status or not progress.counts["passed"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
