"""What the commands print. Results go to standard output, and everything else to standard error."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

import click

_REFRESH_SECONDS = 0.1


def printable(text: str) -> str:
    """Names come from users' files, and must not steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    click.echo(printable(text))


def note(text: str) -> None:
    click.echo(printable(text), err=True)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]


@contextlib.contextmanager
def progress(total: int | None) -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with the iterations and records so far. It draws a bar on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda iterations, records: None
        return
    from rich import progress as bars
    from rich.console import Console

    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TextColumn("{task.description}"),
        bars.TimeRemainingColumn(),
    )
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=total)
        start = shown = time.perf_counter()

        def update(iterations: int, records: int) -> None:
            nonlocal shown
            if (now := time.perf_counter()) - shown > _REFRESH_SECONDS:
                shown = now
                rate = (
                    f"{records / (now - start):,.0f} records/s"
                    if records
                    else f"{iterations / (now - start):,.0f} runs/s"
                )
                bar.update(task, completed=iterations, description=rate)

        yield update
