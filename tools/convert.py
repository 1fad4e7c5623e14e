"""`blobflow convert`."""

import dataclasses
import os
from pathlib import Path

import click

from blobflow.importers import import_model, is_model
from blobflow.importers.single_net import as_single_net, is_single_net
from blobflow.model import Model
from blobflow.proto import NetDef
from blobflow.proto.io import TEXT_SUFFIXES, load_net_or_plan, save_net
from blobflow.tools import options


@click.command()
@click.argument("source", metavar="SRC", type=click.Path(path_type=Path))
@click.argument("target", metavar="DST", type=click.Path(path_type=Path))
@options.debug_option
def convert(source: Path, target: Path) -> None:
    """Write a net, a plan or a model in another form, whole or not at all.

    A net or plan becomes text if DST ends in .pbtxt, .prototxt or .txt, and else binary.

    A Paddle or Caffe2 model becomes one net that holds its weights if DST has such an ending or .pb. Otherwise DST
    is a .minidb file, or a folder for one. bf.load opens each of them.
    """
    to_net = target.suffix.lower() in (".pb", *TEXT_SUFFIXES)
    if not (is_model(source) or os.path.isdir(source)):
        loaded = load_net_or_plan(source)
        if to_net or not (isinstance(loaded, NetDef) and is_single_net(loaded)):
            save_net(loaded, target)
            return
    parts = import_model(source, None, None)
    model = Model(parts, "cpu")  # which checks the net
    if to_net:
        save_net(as_single_net(dataclasses.replace(parts, outputs=list(model.outputs))), target)
    else:
        model.save(target)
