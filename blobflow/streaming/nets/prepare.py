"""Prepares the net that a stream runs: the user's, or one generated for a data set, with the keywords applied."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, cast

import numpy as np

from blobflow.proto import FieldDef, NetDef
from blobflow.proto.errors import NetError
from blobflow.proto.files import PathLike
from blobflow.proto.io import net_from
from blobflow.readers.batch import Rows
from blobflow.readers.database import Database
from blobflow.readers.formats.databases.recognising import UnknownRecords
from blobflow.readers.formats.mixture.sources import Source
from blobflow.readers.formats.objects.iterables import IterableSource, is_iterable_source
from blobflow.readers.iterables import IterableDatabase
from blobflow.readers.reader import Options
from blobflow.readers.sampling.buckets import Lengths
from blobflow.readers.stores.store import ColumnStore, NoSuchField, picked
from blobflow.runtime.op.declarations import declared_spec
from blobflow.runtime.workspace import Workspace
from blobflow.streaming.mixing import Mix, MixedDatabase
from blobflow.streaming.nets import padding
from blobflow.streaming.nets.lengths import bucket_arguments, computed_lengths, is_computed
from blobflow.streaming.nets.map_trial import declare_results
from blobflow.streaming.nets.preprocessing import Preprocessed, add_preprocessing, picture_fields
from blobflow.streaming.nets.sources import FieldLike, GeneratedNet, declaration_of, is_net, listed_files, write_net
from blobflow.streaming.nets.unsigned import add_widening, as_signed
from blobflow.streaming.outputs import decoded
from blobflow.workspace.inference import infer_in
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
    unsigned: Sequence[str] = ()  # the raw fields of uint32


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
    lengths: Lengths | None = None  # for `bucket=`, if the net computes the field


def prepare(source: Any, workspace: Workspace, keywords: StreamOptions) -> PreparedNet:
    fields: Any = keywords.fields
    if fields is not None and (isinstance(fields, str | Mapping) or not hasattr(fields, "__iter__")):
        fields = [fields]
    if fields is not None and str(keywords.db_type).lower() == "raw":
        fields, unsigned = as_signed(fields)
        keywords = replace(keywords, unsigned=unsigned)
    asked = None if fields is None else list({d.name: d for d in map(declaration_of, fields)}.values())
    if keywords.arguments.get("max_tokens") and len(keywords.pad) == 1:
        keywords = replace(
            keywords, arguments={**keywords.arguments, "bucket": _bucket(keywords) or [*keywords.pad][0]}
        )
    if is_net(source, workspace.sandbox.root, keywords.db, keywords.db_type):
        return _batched(_of_net(net_from(source), workspace, asked, keywords), workspace, asked, keywords, True)
    if is_iterable_source(source):
        return _of_iterable(source, workspace, asked, keywords)
    if isinstance(source, Mix) and any(given is not None for given in keywords.selection):
        raise NetError(
            "a mix sets its records' shares itself, so it takes no indices= or weights=", "give weights= to bf.mix"
        )
    return _batched(_of_data_set(source, workspace, asked, keywords), workspace, asked, keywords, True)


def _bucket(keywords: StreamOptions) -> Any:
    return keywords.arguments.get("bucket")


def _sequences(keywords: StreamOptions) -> list[str]:
    """The fields whose length the user expects to vary."""
    return [*keywords.pad, *[_bucket(keywords)] * isinstance(_bucket(keywords), str)]


def _batched(
    prepared: PreparedNet, workspace: Workspace, asked: list[FieldDef] | None, keywords: StreamOptions, measures: bool
) -> PreparedNet:
    """Applies `pad=`, and with `measures` finds the lengths for a `bucket=` that the reader cannot find itself."""
    net = prepared.net
    if "map" in keywords.options:
        declare_results(net, workspace, asked or ())
        padding.allow_any_length_from_map(net, workspace, _sequences(keywords))
    if keywords.pad:
        bucket, max_tokens = bucket_arguments(net)
        padding.add_padding(net, workspace, keywords.pad, {bucket: max_tokens})
        prepared = replace(prepared, names=padding.with_masks(prepared.names, keywords.pad), padded=list(keywords.pad))
    if measures and is_computed(net):
        return replace(prepared, lengths=computed_lengths(net, workspace, keywords.selection[0]))
    return prepared


def _of_iterable(
    source: Any, workspace: Workspace, asked: list[FieldDef] | None, keywords: StreamOptions
) -> PreparedNet:
    """Writes the net for the iterable's first records, on which `map=` is tried too, and then gives it all of them."""
    iterable = IterableSource(source, in_caller=keywords.arguments.get("prefetch") == 0)
    on_head = replace(keywords, selection=(None, None))
    prepared = _batched(_of_data_set(iterable.head, workspace, asked, on_head), workspace, asked, keywords, False)
    bucket, _ = bucket_arguments(net := prepared.net)
    if is_computed(net) and not any(bucket in op.output for op in net.op if op.type == "Read"):
        raise NetError(
            f'bucket names "{bucket}", but the records of {iterable.name} are put in batches before map= computes it',
            "compute it in the generator",
        )
    workspace.blobs[_database_blob(net)] = database = IterableDatabase(iterable, _database_of(net, workspace))
    workspace.context().shared.adopt(database)  # so closing the workspace ends the generator
    return replace(prepared, selection=keywords.selection)


def _database_blob(net: NetDef) -> str:
    return next(op.input[0] for op in net.op if op.type == "CreateReader")


def _database_of(net: NetDef, workspace: Workspace) -> Database:
    return cast(Database, workspace.blobs[_database_blob(net)])


def _write_net(source: Any, workspace: Workspace, read: Sequence[FieldDef], keywords: StreamOptions) -> GeneratedNet:
    """Opens a data set, or each of a mix, and generates the net that reads these fields, or all."""

    def open_source(part: Any) -> Source:
        if is_net(part, workspace.sandbox.root, None, keywords.db_type):
            raise NetError("a mix takes data sets, and not nets")
        written = _write_net(part, workspace, read, keywords)
        database = _database_of(written.net, workspace)
        fields = declared_spec(written.net.var[-1]).fields or ()
        store, format = database.for_reader(fields, budget_bytes)
        named = (replace(field, name=name) for field, name in zip(fields, written.net.op[-1].output, strict=True))
        return Source(store, format, tuple(named), tuple(written.net.external_output))

    if isinstance(source, Mix):
        budget_bytes = (_buffer_mb(keywords) << 20) // len(list(source.data_sets()))
        source = MixedDatabase(source, workspace.sandbox, open_source)
    has_images = "image" in keywords.options or "transform" in keywords.options
    files = listed_files(source, workspace.sandbox, keywords.db_type, has_images)
    written = write_net(files or source, workspace, read, keywords.db_type, keywords.arguments, has_images)
    if has_images and written.paths:
        for name in picture_fields({field.name: field.batched("N") for field in written.fields}, keywords.options):
            written.read_files(name)
    return written


def _buffer_mb(keywords: StreamOptions) -> int:
    """CreateReader refuses a bad value later."""
    given = keywords.arguments.get("buffer_mb")
    return int(given) if isinstance(given, Integral) else Options.buffer_mb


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
        specs = infer_in(workspace, net)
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
    read = [field for field in asked or () if field.name not in (*ROW_FIELDS, *map(padding.mask_of, keywords.pad))]
    if read:  # a field that decides the batches is read even if they leave it out
        read += [
            FieldDef(name=name)
            for name in dict.fromkeys(_sequences(keywords))
            if name and name not in [f.name for f in read]
        ]
    options = dict(keywords.options)
    maps = "map" in options or "transform" in options  # so the outputs may have other names than the fields
    try:
        written = _write_net(source, workspace, read, keywords)
    except UnknownRecords:
        if "map" not in options:
            raise
        raw = [FieldDef(name="key"), FieldDef(name="value")]  # the user's function decodes them
        written, maps = _write_net(source, workspace, raw, keywords), False
    except NoSuchField:
        if not maps:
            raise
        # `fields=` names results of `map` or `transform`, so read every field.
        written, maps = _write_net(source, workspace, [], keywords), False
    net, added = written.net, Preprocessed()
    add_widening(net, keywords.unsigned)
    # A column store's dims are those of all its records.
    if not isinstance(_database_of(net, workspace).head().shards()[0], ColumnStore):
        padding.allow_any_length(net, _sequences(keywords))
    if options:
        if written.texts and callable(options.get("map")):
            options["map"] = _taking_text(options["map"], written.texts)
        batch = 0 if arguments.get("batch_size") == 0 else "N"
        specs = {field.name: field.batched(batch) for field in written.fields}
        specs |= {name: specs[name].but(dtype=np.dtype(np.int64)) for name in keywords.unsigned}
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
