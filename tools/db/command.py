"""The command line of `blobflow db`. Each command's module is imported only to run it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from blobflow.proto.errors import DataError, Error
from blobflow.proto.tensors import dtype_of
from blobflow.runtime.ir.spec import Field
from blobflow.tools.arguments.options import (
    PATH,
    color_option,
    debug_option,
    json_option,
    root_option,
    size_option,
    split_numbers,
    split_pairs,
)

# Hints are written for nets and for Python. These say the same in this command's terms.
_HINTS = {
    r"if its (size|length) varies, declare it ragged.*": "if its size varies, give its name to --ragged",
    r"^list all of them in order.*": "give each in turn to --raw-field, as in --raw-field tokens=uint16:1024",
    r"with fields=": "with --field",
    r"the one in fields=": "its --dtype",
    r"Leave this one out of the fields, or declare a default.*": "Pick fields with --field, or give it a --default",
    r"\bset db_type\b": "give --db-type",
    r"\b(image_field|image|size|color|mean|std|resize)=": lambda match: f"--{match[1].replace('_', '-')}",
    r"overwrite=True": "--overwrite",
    r"^on_error: skip": "--skip-bad",
}


@contextlib.contextmanager
def _hints_for_the_command() -> Iterator[None]:
    try:
        yield
    except Error as error:
        for pattern, words in _HINTS.items():
            error.hint = re.sub(pattern, words, error.hint)  # type: ignore[call-overload]
        raise


def _dtypes(context: click.Context, parameter: click.Parameter, pairs: Sequence[str]) -> dict[str, Any]:
    try:
        return {name: dtype_of(dtype) for name, dtype in split_pairs(context, parameter, pairs).items()}
    except DataError as error:
        raise click.BadParameter("; ".join(filter(None, [error.message, error.hint]))) from None


def _raw_fields(context: click.Context, parameter: click.Parameter, pairs: Sequence[str]) -> tuple[Field, ...]:
    fields = []
    if len(texts := split_pairs(context, parameter, pairs)) < len(pairs):
        raise click.BadParameter("two fields have one name")
    for name, text in texts.items():
        kind, _, dims = text.partition(":")
        dtype = np.dtype(kind) if kind == "uint32" else _dtypes(context, parameter, [f"{name}={kind}"])[name]
        sizes = [click.IntRange(1, 1 << 40)(word, parameter, context) for word in split_numbers(dims)]
        fields.append(Field(name, dtype, tuple(sizes)))
    return tuple(fields)


def _png(context: click.Context, parameter: click.Parameter, path: Path) -> Path:
    if path.suffix.lower() != ".png":
        raise click.BadParameter(f"{str(path)!r} does not end in .png")
    return path


def _only(context: click.Context, parameter: click.Parameter, paths: Sequence[str]) -> str:
    if len(paths) > 1:
        raise click.BadParameter(f'it takes one, not {len(paths)}: put a glob in quotes, as in "train-*"')
    return paths[0] if paths else ""  # none while a shell completes it


_one_source = functools.partial(click.argument, nargs=-1, required=True, type=PATH, callback=_only)
_path = _one_source("path", metavar="PATH")
_db_type = click.option("--db-type", default="", metavar="TYPE", help="The source's format, if it is not recognised.")
_field = click.option("--field", "names", multiple=True, metavar="NAME", help="Take only this field. May be repeated.")
_raw_field = click.option(
    "--raw-field",
    "raw_fields",
    multiple=True,
    metavar="NAME=DTYPE[:DIMS]",
    callback=_raw_fields,
    help="For --db-type raw: each field of a record in turn, such as image=uint8:3x32x32.",
)
_image_field = click.option("--image-field", metavar="NAME", help="The field that holds the images.")
_seed = click.option("--seed", type=int, metavar="N", help="For shuffling.  [default: 0]")


def _overrides(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the options that say more about fields, and passes them on as `overrides`."""

    @click.option("--ragged", multiple=True, metavar="NAME", help="This field's size varies, though not at first.")
    @click.option(
        "--default",
        multiple=True,
        metavar="NAME=VALUE",
        callback=functools.partial(split_pairs, may_be_empty=True),
        help="For the records that lack this field.",
    )
    @_raw_field
    @functools.wraps(command)
    def with_told(
        ragged: tuple[str, ...], default: dict[str, str], raw_fields: tuple[Field, ...], **arguments: Any
    ) -> None:
        from blobflow.tools.db.opening import FieldOverrides

        command(overrides=FieldOverrides(ragged, default, raw_fields), **arguments)

    return with_told


@click.group()
@debug_option
@click.pass_context
def db(context: click.Context) -> None:
    """Look into a data set, check it, or convert it.

    A data set is an LMDB, minidb or LevelDB, a folder of images, a TFRecord, a tar, a NumPy or HDF5 file, a table
    (Parquet, Arrow, CSV, JSON Lines or COCO), or a glob of shards in quotes.
    """
    context.with_resource(_hints_for_the_command())


@db.command()
@_path
@_db_type
@_field
@_overrides
@click.option("--net", "only_net", is_flag=True, help="Print only the net, to save it in a file.")
@json_option
@debug_option
def info(**arguments: Any) -> None:
    """Show the format, size and fields, and a net that reads them."""
    from blobflow.tools.db.info import show_info

    show_info(**arguments)


@db.command()
@_path
@click.option("-n", "--count", type=click.IntRange(1), default=5, show_default=True, help="How many records.")
@click.option("--from", "first", type=click.IntRange(0), default=0, help="The number of the first, from 0.")
@_db_type
@_field
@_raw_field
@json_option
@debug_option
def head(**arguments: Any) -> None:
    """Show the first records. With --json, they are shown in full."""
    from blobflow.tools.db.head import show_head

    if not show_head(**arguments):
        click.get_current_context().exit(1)


@db.command()
@_path
@_db_type
@_field
@_overrides
@json_option
@debug_option
def verify(**arguments: Any) -> None:
    """Check every record, checksum and image.

    Lists each bad record with its cause, and exits with 1 if there is one.
    """
    from blobflow.tools.db.verify import show_verdict

    if not show_verdict(**arguments):
        click.get_current_context().exit(1)


@db.command()
@_one_source("source", metavar="SRC")
@click.argument("target", metavar="DST", type=click.Path(path_type=Path))
@click.option("--to", type=click.Choice(["lmdb", "minidb"]), help="The format of DST, if its ending does not tell.")
@click.option("--overwrite", is_flag=True, help="Replace DST if it is there.")
@_db_type
@_field
@_overrides
@click.option("--dtype", "dtypes", multiple=True, metavar="NAME=DTYPE", callback=_dtypes, help="Convert a field.")
@click.option("--shuffle", is_flag=True, help="Write the records in a random order.")
@_seed
@click.option("--skip-bad", is_flag=True, help="Leave out bad records, and list them: up to 1%, or 10 if that is more.")
@click.option(
    "--images",
    "encoding",
    type=click.Choice(["raw", "jpeg", "png"]),
    help="Decode the images, and store them as HWC pixels or as new files.  [default with --resize or --size: raw]",
)
@click.option("--resize", type=click.IntRange(1, 99999), metavar="N", help="Scale each image's shorter side to this.")
@size_option(help="Scale each image to cover this, and keep its centre.")
@color_option(help="Of decoded pixels. Caffe2's ImageInput expects bgr.  [default: rgb]")
@click.option("--quality", type=click.IntRange(1, 100), metavar="N", help="For --images jpeg.  [default: 90]")
@_image_field
@debug_option
def convert(
    encoding: str | None,
    resize: int | None,
    size: tuple[int, int] | None,
    color: str | None,
    quality: int | None,
    image_field: str | None,
    **arguments: Any,
) -> None:
    """Write a data set as an LMDB or minidb that Caffe2 also reads.

    SRC may also be a net, whose outputs are written. DST appears whole or not at all. A bad record ends the
    conversion, unless --skip-bad is given.
    """
    from blobflow.tools.db.convert import convert_data_set
    from blobflow.tools.db.recoding import Recoding

    if quality and encoding != "jpeg":
        raise click.UsageError("--quality goes with --images jpeg")
    if color == "bgr" and encoding in ("jpeg", "png"):
        raise click.UsageError("--color bgr goes with --images raw: a file is decoded to whichever order is asked for")
    if resize and size and resize < max(size):
        raise click.UsageError("--resize must be at least --size")
    if arguments["seed"] is not None and not arguments["shuffle"]:
        raise click.UsageError("--seed goes with --shuffle")
    recoding = Recoding(encoding or "raw", resize, size, color, quality or 90, image_field)
    if not (encoding or resize or size) and (color or image_field):
        raise click.UsageError("--color and --image-field go with --images, --resize or --size")
    convert_data_set(recoding=recoding if encoding or resize or size else None, **arguments)


@db.command()
@click.argument("sources", nargs=-1, required=True, metavar="SRC...", type=PATH)
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), callback=_png, help="The .png file to write."
)
@click.option("-n", "--count", type=click.IntRange(1, 256), default=32, show_default=True, help="How many images.")
@click.option("--image", type=click.Choice(["train", "eval", "decode"]), help="Preprocess as bf.stream does.")
@size_option(help="For --image.  [default: 224]")
@color_option(help="The order of the channels, where the net does not tell.")
@_image_field
@click.option("--label-field", metavar="NAME", help="The field to write under each image.")
@click.option("--shuffle/--no-shuffle", default=None, help="By default a data set is shuffled, and a net decides.")
@_seed
@_db_type
@_raw_field
@root_option
@debug_option
def preview(**arguments: Any) -> None:
    """Draw the images that a net or a data set delivers.

    They go on one sheet, with their labels, and with normalisation undone. Of several nets, all but the last run
    once first.
    """
    from blobflow.tools.db.preview import write_preview

    write_preview(**arguments)
