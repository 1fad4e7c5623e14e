"""Resolves command-line arguments to a device, a model or an array."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import click

from blobflow.importers import is_model
from blobflow.model.model import Model, load
from blobflow.proto.errors import DataError, DeviceError, NetError
from blobflow.proto.files import PathLike
from blobflow.readers.formats.identification.db_types import known_type
from blobflow.readers.formats.numpy.npy import array_in
from blobflow.readers.formats.registry import UNMARKED_FILE
from blobflow.readers.io.byte_source import LocalFile
from blobflow.readers.io.mapping import mapped, opened
from blobflow.readers.stores.store import reading
from blobflow.runtime.devices import device_name, get_device
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Precision
from blobflow.tools.output.terminal import note

_FOR_DATA = "blobflow db info describes a data set, and blobflow run MODEL --data PATH scores one"


def choose_device(device: str) -> str:
    """Resolves "auto" to a device, and prints the choice."""
    if device != "auto":
        return device
    try:
        chosen, why = get_device(device_name("gpu")).name, ""
    except DeviceError as error:
        chosen, why = "cpu", f" ({error.message})"
    note(f"device: {chosen}{why}")
    return chosen


def model_in(
    files: Sequence[str], device: str, precision: Precision = "float32", fetch: Sequence[str] = ()
) -> Model | None:
    """The model that the arguments name, if they name one."""
    if not any(is_model(Path(file)) or os.path.isdir(file) for file in files):
        for file in filter(_is_data, files):
            raise DataError(f"{file} is not a net or a model", _FOR_DATA)
        return None
    if len(files) > 1:
        raise click.UsageError(
            f"a model cannot be given together with other files, such as {files[1]}. "
            'Data goes after --data, and a glob in quotes: --data "photos/*.jpg"'
        )
    if not is_model(Path(files[0])) and _is_data(files[0]):
        raise DataError(f"{files[0]} is not a net or a model", _FOR_DATA)
    return load_for(fetch, files[0], device, precision)


def load_for(fetch: Sequence[str], path: str, device: str, precision: Precision) -> Model:
    """Loads a model whole, so that it keeps all its effects, or failing that only as far as `fetch` needs it."""
    try:
        return load(path, device, precision=precision)
    except NetError:
        if not fetch:
            raise
    return load(path, device, precision=precision, outputs=fetch)


def _is_data(name: str) -> bool:
    """Whether a path is certainly a data set. A minidb is not, since it may hold saved blobs."""
    return os.path.exists(name) and known_type(LocalFile(Path(name))) not in (None, UNMARKED_FILE)


def load_feed(path: str) -> Array:
    with opened(Path(path), path) as file, reading(path):
        return array_in(mapped(file))


def check_spared(output: Path | None, option: str, inputs: Iterable[PathLike]) -> None:
    """Refuses an output file that is one of the files being read."""
    for path in inputs if output and os.path.exists(output) else ():
        with contextlib.suppress(OSError):
            if output and output.samefile(path):
                raise click.BadParameter(f"it would replace {path}, which is being read", param_hint=option)
