"""What `blobflow run --profile` prints and saves."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from blobflow.proto.files import check_writable, write_whole
from blobflow.runtime.profile import READER, STEP, WAIT, Profile, profiling
from blobflow.tools.output.tables import table_lines
from blobflow.tools.output.terminal import note

_MOST_ROWS = 30
_HEADINGS = {STEP: "operator", READER: "reader stage (all threads)", WAIT: "wait"}


@contextlib.contextmanager
def reported(trace: Path, as_json: bool) -> Iterator[None]:
    check_writable(trace)
    with profiling() as profile:
        yield
        seconds = time.perf_counter() - profile.start
    with write_whole(trace) as file:
        file.write(json.dumps(profile.chrome_trace()).encode())
    tables = {kind: _rows(profile, kind, seconds) for kind in _HEADINGS}
    decoders = _decoder_rows(profile)
    if as_json:  # on standard error like the tables, since standard output has the results
        note(json.dumps({"profile": tables, "image_decoders": decoders, "trace": str(trace)}))
        return
    for kind, rows in tables.items():
        headed = [{_HEADINGS[kind]: row.pop("name"), **row} for row in rows[:_MOST_ROWS]]
        if headed:
            lines = table_lines(
                headed, total_ms="{:.2f}".format, typical_us="{:.1f}".format, of_the_run="{:.1%}".format
            )
            note("\n".join(["", *lines]))
    if decoders:
        note("\n".join(["", *table_lines(decoders, first_at_s="{:.2f}".format)]))
    note(f"\n{_verdict(profile)}trace: {trace} (for chrome://tracing or Perfetto)")


def _rows(profile: Profile, kind: str, seconds: float) -> list[dict[str, Any]]:
    totals: list[Any] = [(name, *total) for (of, name), total in profile.totals.items() if of == kind]
    return [
        {
            "name": name,
            "calls": int(calls),
            "total_ms": total * 1e3,
            "typical_us": _typical(calls, total, longest) * 1e6,
            "of_the_run": total / seconds,
        }
        for name, calls, total, longest in sorted(totals, key=lambda row: -row[2])
    ]


def _decoder_rows(profile: Profile) -> list[dict[str, Any]]:
    """Returns how many of a GPU run's image files each decoder took, and why any fell back to the host."""
    return [
        {"decoder": decoder, "files": files, "first_at_s": first, "reason": reason}
        for (decoder, reason), (files, first) in sorted(profile.decoded.copy().items(), key=lambda item: -item[1][0])
    ]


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
