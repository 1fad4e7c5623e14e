"""The options that several commands have."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from blobflow.importers import is_model
from blobflow.model import Model, load
from blobflow.proto.errors import DataError, DeviceError
from blobflow.runtime.devices import device_name, get_device
from blobflow.runtime.tuning import Precision
from blobflow.tools.output.terminal import note


def _check_device(context: click.Context, parameter: click.Parameter, device: str) -> str:
    try:
        return device if device == "auto" else device_name(device)
    except DeviceError as error:
        raise click.BadParameter(f"{error.message}; {error.hint}") from None


def _split_feeds(context: click.Context, parameter: click.Parameter, feeds: Sequence[str]) -> dict[str, str]:
    for feed in feeds:
        if not all(feed.partition("=")):
            raise click.BadParameter(f"{feed!r} is not NAME=FILE.npy")
    return dict(feed.split("=", 1) for feed in feeds)


debug_option = click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of an error.")
files_argument = click.argument("files", nargs=-1, required=True, metavar="NET...", type=click.Path(readable=False))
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
    callback=_split_feeds,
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


def choose_device(device: str) -> str:
    """Resolves "auto", and says what it chose."""
    if device != "auto":
        return device
    try:
        chosen, why = get_device(device_name("gpu")).name, ""
    except DeviceError as error:
        chosen, why = "cpu", f" ({error.message})"
    note(f"device: {chosen}{why}")
    return chosen


def model_in(files: Sequence[str], device: str, precision: Precision = "float32") -> Model | None:
    """The model that the arguments name, if they name one."""
    if not any(is_model(Path(file)) or os.path.isdir(file) for file in files):
        return None
    if len(files) > 1:
        raise click.UsageError("a model cannot be given together with other files")
    return load(files[0], device, precision=precision)


def load_feed(path: str) -> Any:
    try:
        return np.lib.format.open_memmap(path, "r")  # checks the size that the header claims, and unpickles nothing
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, EOFError) as error:
        raise DataError(f"{path} is not a whole .npy file of plain numbers or strings: {error}") from None
