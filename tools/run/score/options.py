"""The options that go with --data."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from blobflow.operators.data.reading import MAX_BATCH_SIZE
from blobflow.operators.images.base import MAX_SIDE
from blobflow.tools.arguments import options

_LISTS = ("--mean", "--std", "--size")
_NUMBER = re.compile(r"[\[(]?-?[0-9.][0-9./eE-]*[,\])]?")


@dataclasses.dataclass(frozen=True)
class ScoringOptions:
    data: str
    inputs: Mapping[str, str]
    label: str | None
    keep: Sequence[str]
    image: str | None
    size: tuple[int, int] | None
    resize: int | None
    color: str | None
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    top_k: int | None
    classes: Path | None
    batch_size: int | None
    on_error: str | None


class TakesLists(click.Command):
    """Reads `--mean 0.5 0.4 0.3` as `--mean 0.5,0.4,0.3`. Click has no option of a varying length."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if len(joined) > 1 and joined[-2] in _LISTS and _NUMBER.fullmatch(word) and not Path(word).exists():
                joined[-1] += f",{word}"
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def _statistic(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[float, ...] | None:
    if text is None:
        return None
    try:
        parts = [[float(part) for part in word.split("/", 1)] for word in options.split_numbers(text) or [""]]
        values = tuple(top / math.prod(bottom) for top, *bottom in parts)
    except (ValueError, ZeroDivisionError):
        raise click.BadParameter(f"{text!r} is not numbers such as 0.5 or 0.485,0.456,0.406 or 128/255") from None
    if not all(map(math.isfinite, values)) or (parameter.name == "std" and min(values) <= 0):
        raise click.BadParameter("it must be finite" + " and above 0" * (parameter.name == "std"))
    return values


scoring_options = options.together(
    click.option(
        "--data", metavar="PATH", type=options.PATH, help="Score this data set with the model: a row for each record."
    ),
    click.option(
        "--input",
        "inputs",
        multiple=True,
        metavar="INPUT=FIELD",
        callback=options.split_pairs,
        help="The field that feeds an input, where their names differ. May be repeated.",
    ),
    click.option("--label", metavar="FIELD", help="The field that holds the label. By default, one so named."),
    click.option("--keep", multiple=True, metavar="FIELD", help="A field to copy into each row. May be repeated."),
    click.option(
        "--image",
        type=click.Choice(["eval", "whole"]),
        help="eval: resize the shorter side and crop the centre (the default for image files). whole: resize only.",
    ),
    options.size_option(help="By default, the model's own, or else 224."),
    click.option(
        "--resize", type=click.IntRange(1, MAX_SIDE), metavar="N", help="The shorter side. By default, size * 256/224."
    ),
    options.color_option(help="The order of the model's channels."),
    click.option(
        "--mean",
        metavar="X[,X,X]",
        callback=_statistic,
        help="For pixels from 0 to 1, in the order of --color. Write 104 of 255 as 104/255. By default, ImageNet's.",
    ),
    click.option(
        "--std", metavar="X[,X,X]", callback=_statistic, help="Likewise. 1/255 gives steps of 1, as in Caffe."
    ),
    click.option(
        "--top-k",
        type=click.IntRange(0),
        metavar="K",
        help="Write the K best classes and their scores; with 0, the outputs as they are. By default 5 for a softmax.",
    ),
    click.option(
        "--classes",
        type=options.FILE,
        metavar="FILE",
        help="The names of the model's classes: one a line, or JSON.",
    ),
    click.option(
        "--batch-size", type=click.IntRange(1, MAX_BATCH_SIZE), metavar="N", help="By default, as memory allows."
    ),
    click.option(
        "--on-error", type=click.Choice(["raise", "skip"]), help="skip leaves out unreadable records, and lists them."
    ),
)


def parse_scoring_options(given: dict[str, Any]) -> ScoringOptions | None:
    """Builds ScoringOptions from Click's values. Returns None without --data, and then refuses the other options."""
    if given["data"] is not None:
        return ScoringOptions(**given)
    for parameter in click.get_current_context().command.params:
        if given.get(parameter.name or "") not in (None, (), {}):
            raise click.UsageError(f"{parameter.opts[0]} goes with --data")
    return None
