"""What `blobflow run --profile` prints and saves."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

from blobflow.proto.files import write_whole
from blobflow.runtime.profile import READER, STEP, WAIT, Profile, profiling
from blobflow.tools.terminal import note, table

_MOST_ROWS = 30
_HEADINGS = {STEP: "operator", READER: "reader stage (all threads)", WAIT: "wait"}


@contextlib.contextmanager
def reported(trace: Path) -> Iterator[None]:
    with write_whole(trace) as file, profiling() as profile:
        yield
        seconds = time.perf_counter() - profile.start
        file.write(json.dumps(profile.chrome_trace()).encode())
    for kind, heading in _HEADINGS.items():
        rows = sorted(
            ((total, name) for (of, name), total in profile.totals.items() if of == kind), key=lambda row: -row[0][1]
        )
        shown = [
            (
                name,
                f"{calls:.0f}",
                f"{total * 1e3:.2f}",
                f"{_typical(calls, total, longest) * 1e6:.1f}",
                f"{total / seconds:.1%}",
            )
            for (calls, total, longest), name in rows[:_MOST_ROWS]
        ]
        if shown:
            note("\n".join(["", *table([(heading, "calls", "total ms", "typical us", "of the run"), *shown])]))
    note(f"\n{_verdict(profile)}trace: {trace} (for chrome://tracing or Perfetto)")


def _typical(calls: float, total: float, longest: float) -> float:
    """The mean without the longest call, which is usually the one that loads or compiles a kernel."""
    return (total - longest) / (calls - 1) if calls > 1 else total


def _verdict(profile: Profile) -> str:
    def settled(kind: str, prefix: str = "") -> float:
        totals = (total for (of, name), total in profile.totals.items() if of == kind and name.startswith(prefix))
        return sum(total - longest for _, total, longest in totals)

    if not settled(STEP) or not any(kind != STEP for kind, _ in profile.totals):
        return ""
    share = min(1.0, settled(WAIT, "net") / settled(STEP))
    slower = "the data is the slower side" if share > 0.1 else "the net is the slower side, and the data waits for it"
    return f"the net waits for data {share:.0%} of its time: {slower}\n"
