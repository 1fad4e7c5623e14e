"""The progress bar."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from blobflow.runtime.devices import CPU, move
from blobflow.tools.output.terminal import one_line

_REFRESH_SECONDS = 0.25
_SHOWN_SCALARS = 4


@contextlib.contextmanager
def progress(total: int | None, earlier: int = 0) -> Iterator[Callable[[int, int, Mapping[str, Any]], None]]:
    """Yields a function to call with the iterations and records so far, and the latest results.

    The bar is drawn only on a terminal. Results are read only on a redraw, since reading them waits for the GPU.
    """
    if not sys.stderr.isatty():
        yield lambda iterations, records, results: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting; kernels compile on their first use", total=total, completed=earlier)
        start = shown = time.perf_counter()

        def update(iterations: int, records: int, results: Mapping[str, Any]) -> None:
            nonlocal shown
            if (now := time.perf_counter()) - shown > _REFRESH_SECONDS:
                shown = now
                count, unit = (records, "records") if records else (iterations - earlier, "runs")
                rate = f"{count / (now - start):,.0f} {unit}/s"
                bar.update(task, completed=iterations, description="  ".join([*_scalars(results), rate]))

        yield update


def _scalars(results: Mapping[str, Any]) -> list[str]:
    single = [name for name, value in results.items() if getattr(value, "size", 0) == 1 and value.dtype.kind in "biuf"]
    numbers = {name: move(results[name], CPU).item() for name in single[:_SHOWN_SCALARS]}
    return [one_line(f"{name} {x:.4g}" if isinstance(x, float) else f"{name} {x}") for name, x in numbers.items()]
