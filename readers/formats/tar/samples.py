"""Records that are a WebDataset sample: a field for each file, named by its extension in lower case."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from blobflow.proto.errors import DataError, named
from blobflow.proto.tensors import STRING
from blobflow.readers.formats.images.listings import SUFFIXES
from blobflow.readers.formats.numpy.npy import array_in
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.formats.parsing.named import NamedFormat, narrowed, one_string, shaped
from blobflow.readers.stores.store import Store, show_key
from blobflow.runtime.ir.spec import Field
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.coercion import blob_array

if TYPE_CHECKING:
    from blobflow.readers.formats.parsing.pieces import KernelParser

_INTEGER = re.compile(rb"\s*([+-]?[0-9]{1,18})\s*")
_BYTE_ORDER_MARK = "\ufeff".encode()
_IMAGE_TYPES = list(dict.fromkeys(["jpg", "jpeg", "png", "webp", *(suffix[1:].decode() for suffix in SUFFIXES)]))


def _image_group(name: str) -> str | None:
    """For an image's extension, what comes before its type: "seg." for `seg.png`, and "" for `png`. Else None."""
    suffix = name.rpartition(".")[2]
    return name.removesuffix(suffix) if suffix in _IMAGE_TYPES else None


def _decode_mode(field: Field) -> str:
    """How a file is decoded. Declared as a string, any file but a text comes as it is."""
    suffix = field.name.rpartition(".")[2]
    if field.dtype == STRING:
        return "txt" if suffix == "txt" else ""
    return suffix if suffix in ("cls", "npy") or suffix == "txt" and field.dtype is None else ""


class TarSampleFormat(NamedFormat):
    """`cls` is an integer, `txt` UTF-8 text and `npy` an array. Any other file is a string.

    An image's field takes a file of another image type in its place, unless the first samples of `store` show that
    the types have different roles, as `jpg` and `png` do for a photo and its mask.
    """

    noun = "member"
    framed = True

    def __init__(self, store: Store | None = None) -> None:
        self._store = store

    def members(self, record: bytes) -> Mapping[str, Any]:
        from blobflow.readers.formats.tar import member_kernels as kernels

        members: dict[str, bytes | DataError] = {}  # an error is raised only if that member is asked for
        address, at, what = np.frombuffer(record, np.uint8).ctypes.data, 0, kernels.OTHER
        while at < len(record) and what <= kernels.OTHER:
            what, at, start, size, name, name_end, _ = kernels.member_in(address, len(record), at)
            if what == kernels.CUT and start:
                path = show_key(record[name:name_end])
                raise DataError(f"the tar is cut short: {path} has {len(record) - start} of its {size} bytes")
            stem, dot, extension = record[name:name_end].rpartition(b"/")[2].partition(b".")
            if what in (kernels.MEMBER, kernels.LINK) and stem and dot:
                key = extension.lower().decode(errors="surrogateescape")
                if key in members:
                    members[key] = DataError("the sample has it twice")
                elif what == kernels.LINK:  # the store has replaced every link that it could follow
                    hint = "pack the tar with --dereference --hard-dereference, which store the files themselves"
                    members[key] = DataError("it is a link to something that is not a file in the tar", hint)
                else:
                    members[key] = record[start : start + size]
        if what == kernels.SPARSE:
            raise DataError("a member is stored as a sparse file, which is not read", "pack the tar without --sparse")
        if len(record) % kernels.BLOCK or not record:
            raise DataError("the tar is cut short, or the file is not a tar")
        if what > kernels.OTHER or not members:
            raise DataError("the tar is damaged or cut short: a member's header cannot be read")
        return members

    @cached_property
    def _image_names(self) -> dict[str, str | None]:
        """For each `_image_group` in the first samples, its commonest member, or None if a sample has two of them."""
        counts, crowded = Counter[str](), set[str | None]()
        for i in self.peeked(self._store) if self._store else ():
            with contextlib.suppress(DataError):
                assert self._store is not None
                names = list(self.members(self._store.record(i)))
                counts.update(names)
                crowded.update(group for group, count in Counter(map(_image_group, names)).items() if count > 1)
        return {
            group: None if group in crowded else max((group + kind for kind in _IMAGE_TYPES), key=counts.__getitem__)
            for group in map(_image_group, counts)
            if group is not None
        }

    def by_field_name(self, members: Mapping[str, Any]) -> Mapping[str, Any]:
        groups = {name: group for name in members if (group := _image_group(name)) is not None}
        return {name in groups and self._image_names.get(groups[name]) or name: members[name] for name in members}

    def stand_ins(self, field: Field, fields: Fields) -> Collection[str]:
        group = _image_group(field.name)
        if group is None or field.default is not None or not self._image_names.get(group):
            return ()
        return [name for kind in _IMAGE_TYPES if (name := group + kind) not in self.keys(fields)]

    def decode(self, member: bytes | DataError, field: Field) -> Array:
        mode = _decode_mode(field)
        try:
            if isinstance(member, DataError):
                raise member
            if mode == "npy":
                array = blob_array(array_in(np.frombuffer(member, np.uint8)))
                # A field of strings holds whole files, so that is what such a member must be learnt as.
                return one_string(member) if array.dtype == STRING else narrowed(array, field)
            if mode:
                member = member.removeprefix(_BYTE_ORDER_MARK)
            if mode == "cls":
                if not (match := _INTEGER.fullmatch(member)):
                    raise DataError(f"{member[:40]!r} is not a whole number", "declared as a STRING, it comes as it is")
                return shaped(narrowed(np.array([int(match[1])]), field), field)
            if mode == "txt":
                member.decode()
        except UnicodeDecodeError as error:
            raise DataError(
                f'member "{field.name}" is not UTF-8: {error.reason} at byte {error.start}',
                "declared as UINT8 with dims: [-1], it comes as it is",
            ) from None
        except DataError as error:
            raise named(error, f'member "{field.name}"') from None
        as_array = field.dtype == np.uint8
        return shaped(np.frombuffer(member, np.uint8) if as_array else one_string(member).reshape(1), field)

    def is_text(self, field: Field) -> bool:
        return _decode_mode(field) == "txt"

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        from blobflow.readers.formats.tar.sample_kernels import find_named

        return self.parser(fields).found_by(find_named, store, False)

    def may_have(self, store: Store, key: str, stop: int | None) -> Iterable[int]:
        from blobflow.readers.formats.tar.sample_kernels import find_named

        return self.parser((Field(key, STRING, ()),)).found_by(find_named, store, True, stop)

    def parser(self, fields: Fields) -> "KernelParser":
        from blobflow.readers.formats.parsing.pieces import KernelParser
        from blobflow.readers.formats.tar import sample_kernels as kernels

        by_name = {"cls": kernels.CLS, "txt": kernels.TXT, "npy": kernels.NPY, "": kernels.BYTES}
        modes = [by_name[_decode_mode(field)] for field in fields]
        descriptions = np.frombuffer("".join(f"{field.dtype.str:3.3}" for field in fields).encode(), np.uint8)
        stand_ins = [
            (column, name.encode(errors="surrogateescape"))
            for column, field in enumerate(fields)
            for name in self.stand_ins(field, fields)
        ]
        table = np.zeros(
            (len(stand_ins), kernels.LETTERS + max((len(name) for _, name in stand_ins), default=0)), np.int64
        )
        for row, (column, name) in zip(table, stand_ins, strict=True):
            row[: kernels.LETTERS + len(name)] = column, len(name), *name
        dtypes = descriptions.reshape(-1, 3) if kernels.NPY in modes else None
        return KernelParser(self, fields, kernels.locate, dtypes, kernels.TXT in modes or None, table, modes=modes)


def checked_sample(record: bytes) -> bytes:
    """Returns a sample's bytes unchanged. Raises DataError if they are damaged or cut short."""
    TarSampleFormat().members(record)
    return record
