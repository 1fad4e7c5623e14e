"""The command line of the benchmarks."""

import dataclasses
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from blobflow.tools.arguments.options import debug_option
from blobflow.tools.bench.catalog import BENCHMARKS, benchmark
from blobflow.tools.output.terminal import say

if TYPE_CHECKING:
    from blobflow.tools.bench.harness import Figure, Settings

_ONLY_BY_NAME = ("soak",)
_FOLDER = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS), case_sensitive=False), metavar="[NAME]...")
@click.option("--seconds", type=click.FloatRange(0), default=3.0, show_default=True, help="For each measurement.")
@click.option("--minutes", type=click.FloatRange(0), default=30.0, show_default=True, help="For soak.")
@click.option(
    "--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies the size of the data sets."
)
@click.option(
    "--folder", type=click.Path(exists=True, file_okay=False), help="Where the data goes, for the length of the run."
)
@click.option(
    "--caffe2-python", envvar="BLOBFLOW_CAFFE2_PYTHON", metavar="PYTHON", help="An interpreter that has Caffe2."
)
@click.option(
    "--cases",
    type=_FOLDER,
    help="For n3: the repository's tests/data/caffe2/nets.",
)
@click.option(
    "--paddle-python",
    envvar="BLOBFLOW_PADDLE_PYTHON",
    metavar="PYTHON",
    help="An interpreter that has Paddle 2 and paddle2onnx, to export the models if --paddle-models is not given.",
)
@click.option(
    "--paddle-models",
    type=_FOLDER,
    help="For n4 and n8 to n10: a folder of models, as tools/bench/peers/paddle_models.py exports them.",
)
@click.option(
    "--model", "models", multiple=True, metavar="NAME", help="For n4 and n8 to n10: only this. May be repeated."
)
@click.option(
    "--batch-size",
    "batch_sizes",
    type=click.IntRange(1),
    multiple=True,
    default=(1, 16),
    show_default=True,
    help="For n4, n8 and n10. May be repeated.",
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each line.")
@debug_option
def bench(names: Sequence[str], folder: str | None, as_json: bool, **options: Any) -> None:
    """Measure blobflow beside the peers that are installed. By default, every benchmark but soak is run."""
    from blobflow.tools.bench.harness import Settings
    from blobflow.tools.bench.summary import figure_line

    failures = 0
    with tempfile.TemporaryDirectory(prefix="blobflow-bench-", dir=folder) as data:
        settings = Settings(Path(data).absolute(), **options)
        os.environ["BLOBFLOW_CACHE"] = str(settings.folder / "cache")  # cached indexes are deleted with the data
        for name in names or [name for name in BENCHMARKS if name not in _ONLY_BY_NAME]:
            for figure in _figures(name, settings):
                say(json.dumps(dataclasses.asdict(figure)) if as_json else figure_line(figure))
                failures += figure.failed
    if failures:
        raise click.ClickException(f"{failures} of the measurements failed")


bench.help = f"{bench.help}\n\nThe names, which docs/performance.md explains, are {', '.join(BENCHMARKS)}."


def _figures(name: str, settings: "Settings") -> Iterator["Figure"]:
    from blobflow.tools.bench.harness import Figure, Skip

    try:
        yield from benchmark(name)(settings)
    except Skip as skip:
        yield Figure(name.upper(), "blobflow", None, goal=f"skipped: {skip}")
