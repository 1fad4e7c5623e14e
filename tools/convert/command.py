"""`blobflow convert`: rewrites a net, a plan or a model in another file format."""

import contextlib
import dataclasses
import os
from pathlib import Path

import click

from blobflow.importers import import_model, is_model
from blobflow.importers.net_files import as_single_net, is_single_net
from blobflow.model.model import Model
from blobflow.proto import NetDef, PlanDef
from blobflow.proto.errors import DataError, NetError, counted
from blobflow.proto.io import TEXT_SUFFIXES, load_net_or_plan, save_net
from blobflow.proto.text import to_text
from blobflow.readers.formats.identification.db_types import folder_type, known_type
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.ir.spec import Spec
from blobflow.tools.arguments import options
from blobflow.tools.arguments.analysis import shape_option
from blobflow.tools.output.terminal import note

_DATABASE_SUFFIXES = (".minidb", ".db")
# Refused as outputs, since a file with such a suffix would promise a format that it does not hold.
_OTHER_FORMATS = ".h5 .json .lmdb .npy .npz .pdiparams .pdmodel .pt .pth .safetensors .svg .tflite .yaml .yml"
_FOR_DATA = "a data set is converted with `blobflow db convert`"


@click.command()
@click.argument("source", metavar="SRC", type=click.Path(readable=False, path_type=Path))
@click.argument("name", metavar="DST", type=click.Path(readable=False, allow_dash=True))
@shape_option
@options.debug_option
def convert(source: Path, name: str, shapes: dict[str, Spec]) -> None:
    """Write a net, a plan or a model in another form, whole or not at all.

    A net or plan becomes text if DST ends in .pbtxt, .prototxt or .txt, and else binary. With - it is printed.

    A Paddle or Caffe2 model becomes one net that holds its weights if DST has such an ending or .pb. Otherwise DST
    is a .minidb file, or a folder for one. bf.load opens each of them.

    If DST ends in .onnx, the model becomes standard ONNX. --shape states an input whose files leave it open.
    """
    target, suffix = Path(name), Path(name).suffix.lower()
    if suffix in _OTHER_FORMATS.split():
        raise click.UsageError(f"cannot write {suffix} files: DST is a .pbtxt, a .pb, a .minidb, a .onnx or a folder")
    if shapes and suffix != ".onnx":
        raise click.UsageError("--shape applies only where DST is a .onnx file")
    with contextlib.suppress(OSError):
        if source.samefile(target):
            raise click.UsageError("SRC and DST are the same")
    to_net = name == "-" or suffix in (".pb", *TEXT_SUFFIXES)
    to_database = suffix in (*_DATABASE_SUFFIXES, ".onnx") or name.endswith("/") or os.path.isdir(target)
    if not is_model(source):
        if os.path.isdir(source) and folder_type(source):
            raise DataError(f"{source} is a data set, and no model", _FOR_DATA)
        if not os.path.isdir(source):
            loaded = _loaded(source)
            if to_net or not (to_database or (isinstance(loaded, NetDef) and is_single_net(loaded))):
                return _write(loaded, name)
    imported = import_model(source, None, None)
    model = Model(imported, "cpu")  # building the Model checks the net
    if to_net:
        return _write(as_single_net(dataclasses.replace(imported, outputs=list(model.outputs))), name)
    model.save(target, {blob or next(iter(model.inputs), ""): spec for blob, spec in shapes.items()})
    note(f"wrote {target}: a model of {counted(len(model.net.op), 'operator')} and its weights")


def _loaded(source: Path) -> NetDef | PlanDef:
    try:
        return load_net_or_plan(source)
    except NetError as error:
        if known_type(LocalFile(source)):
            error.hint = _FOR_DATA
        raise


def _write(net: NetDef | PlanDef, name: str) -> None:
    if name == "-":
        # Escaped, so that no name can hold terminal control codes.
        return click.echo(to_text(net, as_utf8=False), nl=False)
    save_net(net, name)
    parts = counted(len(net.op), "operator") if isinstance(net, NetDef) else counted(len(net.network), "net")
    form = "text" if name.lower().endswith(TEXT_SUFFIXES) else "binary"
    note(f"wrote {name}: {parts}, as {form}")
