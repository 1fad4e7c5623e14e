"""Prepares the net that a stream runs: the user's, or one generated for a data set, with the keywords applied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blobflow.proto import FieldDef, NetDef
from blobflow.proto.errors import NetError
from blobflow.proto.files import PathLike
from blobflow.proto.io import net_from
from blobflow.readers.batch import Rows
from blobflow.readers.formats.databases.recognising import UnknownRecords
from blobflow.readers.stores.store import ColumnStore, NoSuchField, picked
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.map_trial import declare_results
from blobflow.streaming.outputs import decoded
from blobflow.streaming.padding import add_padding, allow_any_length, allow_any_length_from_map, mask_of, with_masks
from blobflow.streaming.preprocessing import Preprocessed, add_preprocessing
from blobflow.streaming.sources import FieldLike, declaration_of, is_net, listed_files, write_net
from blobflow.workspace.inference import infer
from blobflow.workspace.pipeline import with_arguments

ROW_FIELDS: dict[str, Callable[[Rows], Any]] = {"_source": Rows.sources, "_index": Rows.numbers, "_valid": Rows.valid}


def valid_in_all(taken: Sequence[Rows]) -> Any:
    """Returns the mask of the rows that are real, not padding, in every reader of a run."""
    masks = [rows.valid() for rows in taken if rows is taken[0] or rows.real < len(rows.ids)]
    if len(set(map(len, masks))) > 1:
        raise NetError("one _valid cannot mark the padding of batches of different sizes", "use GetProperty for each")
    return np.logical_and.reduce(masks)


@dataclass(frozen=True)
class StreamOptions:
    """`bf.stream`'s keywords. `arguments` go to CreateReader, and `options` to `add_preprocessing`."""

    fields: Sequence[FieldLike] | None
    arguments: Mapping[str, Any]
    selection: tuple[Any, Any]  # indices and weights
    options: Mapping[str, Any]
    pad: Mapping[str, Any]
    shard: object = None
    db: PathLike | None = None
    db_type: str | None = None


@dataclass(frozen=True)
class PreparedNet:
    net: NetDef
    names: list[str]  # the keys of a batch
    selection: tuple[Any, Any]  # the indices and weights for its reader
    written_as: NetDef | None = None  # the unmodified net, for line numbers in errors
    texts: Sequence[str] = ()  # the outputs that are given as `str`
    shard: object = None  # `bf.stream`'s keyword, where the net has something to shard
    bfloat16: Sequence[str] = ()  # the float32 outputs that are given as bfloat16
    structure: type | None = None  # list, tuple or dict, if `transform=` gives several views
    padded: Sequence[str] = ()  # the outputs that `pad=` has made dense


def prepare(source: Any, workspace: Workspace, keywords: StreamOptions) -> PreparedNet:
    fields: Any = keywords.fields
    if fields is not None and (isinstance(fields, str | Mapping) or not hasattr(fields, "__iter__")):
        fields = [fields]
    asked = None if fields is None else list({d.name: d for d in map(declaration_of, fields)}.values())
    prepared = _unpadded(source, workspace, asked, keywords)
    if "map" in keywords.options:
        declare_results(prepared.net, workspace, asked or ())
        allow_any_length_from_map(prepared.net, workspace, keywords.pad)
    if not keywords.pad:
        return prepared
    add_padding(prepared.net, workspace, keywords.pad, {})
    return replace(prepared, names=with_masks(prepared.names, keywords.pad), padded=list(keywords.pad))


def _unpadded(source: Any, workspace: Workspace, asked: list[FieldDef] | None, keywords: StreamOptions) -> PreparedNet:
    if is_net(source, workspace.folder.root, keywords.db, keywords.db_type):
        return _of_net(net_from(source), workspace, asked, keywords)
    has_images = "image" in keywords.options or "transform" in keywords.options
    files = listed_files(source, workspace.folder, keywords.db_type, has_images)
    return _of_data_set(files or source, workspace, asked, keywords)


def _of_net(
    written: NetDef, workspace: Workspace, asked: list[FieldDef] | None, keywords: StreamOptions
) -> PreparedNet:
    types, arguments = [op.type for op in written.op], keywords.arguments
    if arguments and "CreateReader" not in types:
        raise NetError(f"{', '.join(arguments)} would go to a CreateReader, but the net has none")
    if keywords.db is not None and types.count("CreateDB") != 1:
        raise NetError(f"db= replaces the path of one CreateDB, but the net has {types.count('CreateDB')}")
    for field in asked or ():
        if len(field.ListFields()) > 1:
            raise NetError(f'fields= takes only names for a net: declare "{field.name}" in the var of its reader')
    # Setting db_type to None clears the net's, since the new file may have another format.
    opening = {} if keywords.db is None and keywords.db_type is None else {"db_type": keywords.db_type}
    overrides: dict[str, dict[str, Any]] = {"CreateReader": dict(arguments), "CreateDB": opening}
    if keywords.db is not None:
        overrides["CreateDB"]["db"] = keywords.db
    if "CreateDB" not in types and keywords.shard == "auto":
        raise NetError('shard="auto" splits the records of a CreateDB, but the net has none')
    net = with_arguments(written, overrides)
    added = Preprocessed()
    if keywords.options:
        held = {name: value for name, value in workspace.blobs.items() if name in workspace}
        specs = infer(net, held, root=workspace.folder.root)
        outputs = picked(f'net "{net.name}"', specs, net.external_output, "blob") if net.external_output else []
        added = add_preprocessing(
            net, workspace, {name: specs[name] for name in outputs}, keywords.options, keywords.selection
        )
    names = list(dict.fromkeys(net.external_output)) if asked is None else [field.name for field in asked]
    # A net that reads only queues has nothing to shard.
    shard = keywords.shard if "CreateDB" in types else None
    return PreparedNet(net, names, keywords.selection, written, added.texts, shard, added.bfloat16, added.structure)


def _of_data_set(
    source: Any, workspace: Workspace, asked: list[FieldDef] | None, keywords: StreamOptions
) -> PreparedNet:
    if keywords.db is not None:
        raise NetError("db= replaces the path in a net, but the source is a data set")
    if asked == []:
        raise NetError("fields= is empty, so the batches would be too")
    arguments = keywords.arguments
    read = [field for field in asked or () if field.name not in (*ROW_FIELDS, *map(mask_of, keywords.pad))]
    options = dict(keywords.options)
    maps = "map" in options or "transform" in options  # so the outputs may have other names than the fields
    try:
        written = write_net(source, workspace, read, keywords.db_type, arguments)
    except UnknownRecords:
        if "map" not in options:
            raise
        raw = [FieldDef(name="key"), FieldDef(name="value")]  # the user's function decodes them
        written, maps = write_net(source, workspace, raw, keywords.db_type, arguments), False
    except NoSuchField:
        if not maps:
            raise
        # `fields=` names results of `map` or `transform`, so read every field.
        written, maps = write_net(source, workspace, [], keywords.db_type, arguments), False
    net, added = written.net, Preprocessed()
    (database,) = (workspace.blobs[op.input[0]] for op in net.op if op.type == "CreateReader")
    if not isinstance(database.store.shards()[0], ColumnStore):  # whose dims are those of all its records
        allow_any_length(net, keywords.pad)
    if options:
        if written.texts and callable(options.get("map")):
            options["map"] = _taking_text(options["map"], written.texts)
        batch = 0 if arguments.get("batch_size") == 0 else "N"
        specs = {field.name: field.batched(batch) for field in written.fields}
        added = add_preprocessing(net, workspace, specs, options, keywords.selection)
    for name in ROW_FIELDS.keys() & net.external_output if asked is None or maps else ():
        raise NetError(
            f'a field is named "{name}", which is the stream\'s own key for its rows',
            "rename it, or pick the others with fields=",
        )
    names = list(net.external_output) if asked is None else [field.name for field in asked]
    if maps and asked:
        names = [*net.external_output, *(name for name in names if name in ROW_FIELDS)]
    texts = list(dict.fromkeys([*written.texts, *added.texts]))
    return PreparedNet(net, names, keywords.selection, None, texts, keywords.shard, added.bfloat16, added.structure)


def _taking_text(function: Callable[..., Any], texts: Sequence[str]) -> Callable[..., Any]:
    def call(sample: dict[str, Any], rng: Any) -> Any:
        return function(sample | {name: decoded(sample[name]) for name in texts if name in sample}, rng)

    return call
