"""The database of Caffe2's predictor_exporter, which is also what `Model.save` writes.

It is a checkpoint of the parameters, after a plain string that describes the model and holds its nets.
"""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from google.protobuf.message import DecodeError

from blobflow.importers.finding import META_NET_DEF, SAVED_MODEL
from blobflow.importers.imported_model import (
    ImportedModel,
    check_operators,
    chosen_inputs,
    example_shape,
    outside_reads,
)
from blobflow.importers.init_run import run_init
from blobflow.importers.pruning import pruned, pruned_init
from blobflow.operators.data.saved.reading import SavedBlobs
from blobflow.operators.data.saved.writing import save_blobs
from blobflow.proto import NetDef
from blobflow.proto.errors import DataError, did_you_mean, listed
from blobflow.proto.saved_pb2 import MetaNetDef
from blobflow.readers.database import Database
from blobflow.readers.formats.location import Location
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.op.arguments import encode_argument
from blobflow.runtime.system.sandbox import PathSandbox

_DATABASE_SUFFIXES = (".minidb", ".db")
_READER = "!!PREDICTOR_DBREADER"
_GLOBAL_INIT, _PREDICT_INIT, _PREDICT = "GLOBAL_INIT_NET_TYPE", "PREDICT_INIT_NET_TYPE", "PREDICT_NET_TYPE"
_PARAMETERS, _INPUTS, _OUTPUTS = "PARAMETERS_BLOB_TYPE", "INPUTS_BLOB_TYPE", "OUTPUTS_BLOB_TYPE"


def import_predictor(
    path: Path, inputs: Sequence[str] | None, name: str | None, wanted: Sequence[str] | None
) -> ImportedModel:
    root = (path if path.is_dir() else path.parent).absolute()
    database = Database(Location(PathSandbox(), str(path)), 1, 0, None)
    meta = _description(SavedBlobs(database.store), root)
    suffix = _suffix(meta, path, name)
    nets = {entry.key: entry.value for entry in reversed(meta.nets)}  # reversed, so that the first entry of a key wins
    lists = {entry.key: list(entry.value) for entry in reversed(meta.blobs)}
    inits = [nets[key + suffix] for key in (_GLOBAL_INIT, _PREDICT_INIT) if key + suffix in nets]
    predict = pruned(nets[_PREDICT + suffix], wanted)
    inits[-1:] = [pruned_init(init, predict, wanted) for init in inits[-1:]]
    check_operators(path, (*inits, predict))
    made: dict[str, Checked] = {_READER: database}
    for init in inits:
        # A model without parameters has a Load with no outputs, which is dropped.
        idle = [i for i, op in enumerate(init.op) if op.type == "Load" and not op.output and not op.arg]
        for i in reversed(idle):
            del init.op[i]
        run_init(init, made, root, path)
    reads, outputs = outside_reads(predict), list(dict.fromkeys(lists.get(_OUTPUTS + suffix, predict.external_output)))
    declared = lists.get(_INPUTS + suffix, [])
    names = [blob for blob in declared if blob in reads] if inputs is None else chosen_inputs(inputs, reads)
    names += [blob for blob in reads if blob not in made]
    parameters = lists.get(_PARAMETERS + suffix, [])
    placeholders = {_READER, *names, *(blob for blob in (*declared, *outputs) if blob not in (*reads, *parameters))}
    params = {blob: value for blob, value in made.items() if blob not in placeholders}
    return ImportedModel(predict, params, {blob: example_shape(made.get(blob)) for blob in names}, outputs, root)


def _description(saved: SavedBlobs, root: Path) -> MetaNetDef:
    name = saved.store.name
    if META_NET_DEF not in saved.names:
        raise DataError(f"{name} holds blobs, but no model: it has no {META_NET_DEF}", "read it with a Load operator")
    try:
        return MetaNetDef.FromString(saved.load(META_NET_DEF, PathSandbox(root, sealed=True)))
    except (DecodeError, TypeError):
        raise DataError(f"{name} is damaged: its {META_NET_DEF} is not a MetaNetDef") from None


def _suffix(meta: MetaNetDef, path: Path, name: str | None) -> str:
    """Returns the suffix that the keys of the export `name` have in the MetaNetDef."""
    keys = [str(entry.key) for entry in meta.nets]
    suffixes = {key[len(_PREDICT) + 1 :]: key[len(_PREDICT) :] for key in keys if key.startswith(_PREDICT)}
    if not suffixes:
        raise DataError(f"{path} holds no predict net")
    if name is None and len(suffixes) == 1:
        return suffixes.popitem()[1]
    if (name or "") in suffixes:
        return suffixes[name or ""]
    names = listed(f'"{export}"' for export in suffixes)
    if name is None:
        raise DataError(f"{path} holds {len(suffixes)} exports: {names}", "choose one with name=")
    raise DataError(f'{path} has no export named "{name}"', did_you_mean(name, suffixes, f"it has {names}"))


def save_model(imported: ImportedModel, path: Path) -> None:
    """Saves a model to the file `path`, or to a file in that folder. A failure leaves no new folder behind."""
    is_file = os.path.isfile(path) or (path.suffix.lower() in _DATABASE_SUFFIXES and not os.path.isdir(path))
    file = path if is_file else path / SAVED_MODEL
    if not is_file and os.path.islink(file):  # a downloaded folder may hold a link that points anywhere
        raise DataError(f"cannot write {file}: it is a link", "remove it, or give the path of the file itself")
    new_folders = [folder for folder in file.parents if not os.path.exists(folder)]
    try:
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            raise DataError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error
        _export(imported, file)
    except BaseException:
        with contextlib.suppress(OSError, ValueError):
            for folder in new_folders:
                folder.rmdir()
        raise


def _export(imported: ImportedModel, path: Path) -> None:
    """Writes a minidb, which Caffe2's `prepare_prediction_net` loads."""
    load = NetDef(name="global-init", external_input=[_READER], external_output=imported.params)
    if imported.params:
        load.op.add(type="Load", input=[_READER], output=imported.params)
    # Caffe2 builds a net only once everything that it lists as an input exists.
    placeholders = NetDef(name="predict-init")
    inputs = [
        name for name in dict.fromkeys([*imported.inputs, *imported.net.external_input]) if name not in imported.params
    ]
    for name in inputs:
        shape = encode_argument("shape", imported.inputs.get(name) or (1,))
        placeholders.op.add(type="ConstantFill", output=[name], arg=[shape])
    meta = MetaNetDef()
    for key, net in ((_PREDICT_INIT, placeholders), (_GLOBAL_INIT, load), (_PREDICT, imported.net)):
        meta.nets.add(key=key, value=net)
    for key, blobs in ((_PARAMETERS, imported.params), (_INPUTS, inputs), (_OUTPUTS, imported.outputs)):
        meta.blobs.add(key=key, value=blobs)
    save_blobs(path, "minidb", {META_NET_DEF: meta.SerializeToString(), **imported.params})
