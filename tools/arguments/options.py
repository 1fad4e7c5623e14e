"""The options that several commands have."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import click

from blobflow.proto.errors import DeviceError
from blobflow.runtime.devices import device_name

Command: TypeAlias = Callable[..., Any]


def _check_device(context: click.Context, parameter: click.Parameter, device: str) -> str:
    try:
        return device if device == "auto" else device_name(device)
    except DeviceError as error:
        raise click.BadParameter(f"{error.message}; {error.hint}") from None


def split_pairs(
    context: click.Context, parameter: click.Parameter, pairs: Sequence[str], may_be_empty: bool = False
) -> dict[str, str]:
    for pair in pairs:
        name, equals, value = pair.partition("=")
        if not (name and equals and (value or may_be_empty)):
            raise click.BadParameter(f"{pair!r} is not {parameter.metavar}")
    return dict(pair.split("=", 1) for pair in pairs)


def split_numbers(text: str) -> list[str]:
    """Splits a list of numbers as people type or paste it: 224x224, 1,3,8,8 or (0.5, 0.5)."""
    return text.strip("[]() ").replace("x", " ").replace(",", " ").split()


def _size(context: click.Context, parameter: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    from blobflow.operators.images.base import MAX_SIDE

    if len(words := split_numbers(text)) not in (1, 2):
        raise click.BadParameter(f"{text!r} is not a number of pixels, or HEIGHTxWIDTH")
    sides = [click.IntRange(1, MAX_SIDE)(word, parameter, context) for word in words]
    return sides[0], sides[-1]


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Returns one decorator for these options, which the help lists in this order."""
    return lambda command: functools.reduce(lambda inner, option: option(inner), reversed(options), command)


FILE = click.Path(dir_okay=False, path_type=Path)
PATH = click.Path(readable=False)  # unchecked, but a shell completes it

size_option = functools.partial(click.option, "--size", metavar="N|HxW", callback=_size)
color_option = functools.partial(click.option, "--color", type=click.Choice(["rgb", "bgr", "gray"]))
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
debug_option = click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error.")
files_argument = click.argument("files", nargs=-1, required=True, metavar="NET...", type=PATH)
device_option = click.option(
    "--device",
    default="auto",
    show_default=True,
    callback=_check_device,
    shell_complete=lambda context, parameter, start: [x for x in ("auto", "cpu", "gpu") if x.startswith(start)],
    help="cpu, gpu, gpu:N, or auto: the GPU if there is one.",
)
feed_option = click.option(
    "--feed",
    "feeds",
    multiple=True,
    metavar="NAME=FILE.npy",
    callback=split_pairs,
    help="Put an array in a blob. May be repeated.",
)
root_option = click.option(
    "--root",
    default=".",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="Where the nets' relative paths start.",
)
allow_write_option = click.option(
    "--allow-write",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A folder besides the root that nets may write in.",
)
allow_url_option = click.option(
    "--allow-url",
    multiple=True,
    metavar="PREFIX",
    help="Let nets read the URLs that start with this, such as s3://bucket/.",
)
net_options = together(root_option, allow_write_option, allow_url_option, json_option, debug_option)
