"""Tells a net from a data set, and writes the net that reads a data set."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from blobflow.proto import FieldDef, NetDef, VarDef
from blobflow.proto.errors import DataError, NetError, counted, nearest
from blobflow.proto.file_types import head_of
from blobflow.proto.tensors import DATA_TYPES, dtype_of
from blobflow.readers.database import Database
from blobflow.readers.formats.identification.db_types import claims_data_set, known_type
from blobflow.readers.formats.identification.shards import is_numbered
from blobflow.readers.formats.images.listings import is_image
from blobflow.readers.formats.location import InMemory, Location
from blobflow.readers.formats.numpy.arrays import Arrays, by_field
from blobflow.readers.formats.objects.store import Objects
from blobflow.readers.formats.opening import wants_raw
from blobflow.readers.formats.parsing.base import Fields, completed
from blobflow.readers.formats.registry import UNMARKED_FOLDER
from blobflow.readers.formats.tables.opening import table_in_memory
from blobflow.readers.io.byte_source import LocalFile, byte_source
from blobflow.readers.stores.store import Store, picked
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Checked
from blobflow.runtime.memory.coercion import as_array
from blobflow.runtime.op.declarations import declared_spec, default_of, field_def, is_nameable
from blobflow.runtime.system.sandbox import PathSandbox
from blobflow.runtime.system.urls import is_url
from blobflow.runtime.workspace import Workspace
from blobflow.workspace.pipeline import set_arguments, unused_name

FieldLike: TypeAlias = str | Mapping[str, Any] | Field | FieldDef  # a field's name, or its declaration

_NET_SUFFIXES = (".pbtxt", ".pb", ".prototxt", ".textproto", ".txtpb")
_TRIED_PATHS = 64  # how many strings of a list are looked up on disk, to tell paths from records


def is_net(source: object, root: Path, db: object = None, db_type: str | None = None) -> bool:
    """Whether `source` is a net. A path is one unless it is a folder, a glob or a file of a known data format."""
    if db_type is not None and db is None:  # db_type without db says that a path is a data set
        return isinstance(source, NetDef | bytes)
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, NetDef | bytes) or hasattr(source, "to_proto")
    name = os.fspath(source)
    if "\n" in name or "\0" in name:  # a net's text in place of its path: load_net reports that
        return True
    # A net's path starts at the working folder, not at the root.
    if os.path.isfile(name) and not os.path.exists(root / name):
        root = Path()
    if os.path.isfile(root / name):
        return not claims_data_set(name) and known_type(LocalFile(root / name)) is None
    if os.path.exists(root / name):
        return not os.path.isdir(root / name)  # a pipe can only be a net
    return name.lower().endswith(_NET_SUFFIXES) and glob.escape(name) == name


def listed_files(source: object, sandbox: PathSandbox, db_type: str | None, images: bool) -> Location | None:
    """Returns the Location of a list of data files, or None if `source` is not one.

    Any other list of strings is a data set of strings. So is a list of image files, unless `images` is set.
    """
    if not (isinstance(source, list | tuple) and source and all(isinstance(x, str | os.PathLike) for x in source)):
        return None
    names = tuple(map(os.fspath, source))
    are_strings = all(isinstance(x, str) for x in source)  # a Path is never a record
    if are_strings and not db_type and not _are_paths(names, sandbox.root, images):
        return None
    return Location(sandbox, f"the list of {counted(len(names), 'file')}", db_type or "", listed=names)


def _are_paths(strings: Sequence[str], root: Path, images: bool) -> bool:
    """Whether strings are meant as the files of a data set, even if some or all of them are mistyped."""

    def is_data_set(name: str) -> bool:
        found = known_type(LocalFile(root / name)) if name and os.path.exists(root / name) else None
        return found is not None and (images or found != UNMARKED_FOLDER)

    def is_named_like_one(name: str) -> bool:
        if is_url(name) and name.lower().startswith("http"):  # a signature may follow the suffix
            name = name.partition("?")[0]
        is_picture = images and is_image(os.fsencode(os.path.basename(name)))
        return is_picture or claims_data_set(name) or is_numbered(name) and not Path(name).suffix

    first, *others = strings[:_TRIED_PATHS]
    if is_data_set(first) or all(map(is_named_like_one, strings)):
        return True
    # Files of an unknown format are records, for `map` to open.
    if head_of(root / first) and not is_named_like_one(first):
        return False
    if not any(map(is_data_set, others)):
        return False
    return "/" in first or "." in first or nearest(first, [*others, *os.listdir(root)]) is not None


def declaration_of(asked: FieldLike) -> FieldDef:
    """Converts an entry of `fields=` to a FieldDef. A dict has FieldDef's members, with a plain `default`."""
    if isinstance(asked, FieldDef):
        return asked
    if isinstance(asked, Field):
        return field_def(asked)
    try:
        members: dict[str, Any] = {"name": asked} if isinstance(asked, str) else dict(asked)
        default = members.pop("default", None)
        if "dtype" in members:
            members["dtype"] = _data_type(members["dtype"])
        if "dims" in members:
            members["dims"] = [-1 if dim is None else dim for dim in members["dims"]]
        declaration = FieldDef(**members)
        if default is not None:
            declaration.default.CopyFrom(default_of(default))
    except (TypeError, ValueError) as error:
        raise NetError(
            f"fields= cannot take {asked!r}: {error}",
            'give a name, or a dict such as {"name": "tokens", "dtype": "int64", "dims": [-1], "default": 0}',
        ) from None
    if not declaration.name:
        raise NetError(f"fields= cannot take {asked!r}: it has no name")
    return declaration


def _data_type(dtype: Any) -> int:
    return DATA_TYPES[dtype_of(dtype if isinstance(dtype, str | int) else np.dtype(dtype).name)]


@dataclass
class GeneratedNet:
    """A generated net that ends in a Read with an output for each of `fields`. Those in `texts` hold UTF-8."""

    net: NetDef
    fields: Fields
    texts: list[str]
    paths: dict[str, str]  # for each field that may hold paths, the field that has those files' bytes

    def read_files(self, name: str) -> None:
        """Makes an output that holds paths hold the files at them instead. Any other is left as it is."""
        for field in self.net.var[-1].field:
            if field.name == name and name in self.paths:
                field.name = self.paths[name]
                self.texts = [text for text in self.texts if text != name]


def write_net(
    source: Any,
    workspace: Workspace,
    asked: Sequence[FieldDef],
    db_type: str | None,
    arguments: Mapping[str, Any],
    images: bool = False,
) -> GeneratedNet:
    """Opens a data set in the workspace, and generates the net that reads it.

    `arguments` are CreateReader's, and `images` says that the net will decode images.
    Raises NoSuchField if the data lacks a requested field.
    """
    declared = declared_spec(VarDef(name="fields", kind=VarDef.READER, field=asked)).fields
    names = [field.name for field in asked]
    net = NetDef(name="stream")
    if isinstance(source, str | os.PathLike):
        db = unused_name("db", workspace, names)
        location = Location(workspace.sandbox, os.fspath(source), db_type or "")
        if names and location.is_columnar():
            net.var.add(name=db, kind=VarDef.DB, field=[FieldDef(name=name) for name in names])
        opening = {"db": source, "db_type": db_type, "raw": wants_raw(location, names) or None}
        set_arguments(net.op.add(type="CreateDB", output=[db]), opening)
        workspace.run(net)  # opens the database, and the finished net reuses the handle
        database: Checked = workspace.blobs[db]
    else:
        if isinstance(source, Database):
            database = source
        elif isinstance(source, Location):
            location = replace(source, wanted=tuple(names))
            database = Database(location, 1, 0, None, wants_raw(location, names))
        else:
            beside = byte_source("table", workspace.sandbox)  # so the paths in a table start at the root
            store: Store | None = table_in_memory(source, names, beside, images)
            if store is None:
                store = _in_memory(source, names, concurrent=(arguments.get("threads") or 1) != 1)
            database = Database(InMemory(workspace.sandbox, store.name, store=store), 1, 0, None)
        db = unused_name("stream/db", workspace, names)  # no operator recreates this blob, so no field may overwrite it
        workspace.blobs[db] = database
        net.external_input.append(db)

    skip = arguments.get("on_error") == "skip"
    if database.format.by_name:
        fields = database.format.fields_in(database.head(), declared, skip, False, spread=True)
    else:  # the format is positional, so every field is read
        fields = database.reader_fields(None, skip)
        picked(database.head().name, [field.name for field in fields], names)
        changed = {field.name: field for field in completed(declared or (), fields)}
        fields = tuple(changed.get(field.name, field) for field in fields)
    outputs = [field.name for field in fields]
    for field in fields:
        if not is_nameable(field):
            raise DataError(f"{database.head().name} has a field named {field.name!r}", "pick the others with fields=")
    reader = unused_name("reader", workspace, outputs)
    net.var.add(name=reader, kind=VarDef.READER, field=map(field_def, fields))
    set_arguments(net.op.add(type="CreateReader", input=[db], output=[reader]), arguments)
    net.op.add(type="Read", input=[reader], output=outputs)
    net.external_output.extend(names or outputs)
    texts = [field.name for field in fields if database.format.is_text(field)]
    paths = {field.name: name for field in fields if (name := database.format.files_named_by(field))}
    return GeneratedNet(net, tuple(field for field in fields if field.name in net.external_output), texts, paths)


def _in_memory(source: Any, names: Sequence[str], concurrent: bool) -> Store:
    if isinstance(source, Store):  # a subcommand has already opened it
        return source
    kind = type(source).__name__
    if isinstance(source, np.ndarray) or hasattr(source, "__dlpack__") and hasattr(source, "detach"):
        source = by_field(as_array(source))
    if isinstance(source, Mapping):
        if not all(isinstance(key, str) for key in source):
            raise DataError(f"the keys of the {kind} must be strings: they name the fields")
        try:
            arrays = {key: source[key] for key in picked(f"the {kind}", source, names)}
        except ValueError as error:  # an open .npz loads its arrays only here
            raise DataError(f"cannot read the {kind}: {error}") from None
        return Arrays(f"the {kind}", arrays)
    if hasattr(type(source), "__len__") and hasattr(type(source), "__getitem__"):
        return Objects(source, concurrent)
    raise NetError(
        f"cannot stream a {kind}: give a net, a path, a dict of arrays, a table, a generator function, "
        "or an object with __len__ and __getitem__",
        "each loop starts again, so give the generator function and not what it returns. Or put the records in a queue"
        if np.iterable(source)
        else "",
    )
