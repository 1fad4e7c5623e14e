"""The process of one benchmark step of `./run gpu`."""

import os
from dataclasses import replace
from pathlib import Path

import click

from blobflow.tools.bench.catalog import benchmark
from blobflow.tools.bench.gpu.steps import record
from blobflow.tools.bench.harness import Settings, Skip, failure


@click.command()
@click.argument("name")
@click.argument("folder", type=click.Path(path_type=Path))
@click.argument("seconds", type=float)
@click.option("--rehearse", is_flag=True)
def step(name: str, folder: Path, seconds: float, rehearse: bool) -> None:
    """Records each figure of a benchmark. A peer may be skipped, but to skip the whole benchmark is a failure."""
    os.environ["BLOBFLOW_CACHE"] = str(folder / "cache")  # cached indexes are deleted with the data
    try:
        for figure in benchmark(name)(Settings(folder, 1, seconds, None, None, rehearsal=rehearse)):
            meaningless = rehearse and figure.value is not None
            record(replace(figure, goal="meaningless: a rehearsal", met=None) if meaningless else figure)
    except Skip as skip:
        record(failure(name.upper(), "blobflow", str(skip)))


if __name__ == "__main__":
    step()
