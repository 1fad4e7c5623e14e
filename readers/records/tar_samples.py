"""Records that are a WebDataset sample: a field for each file, named by its extension in lower case."""

import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from blobflow.proto.errors import DataError
from blobflow.proto.tensors import STRING
from blobflow.readers.records.base import Fields
from blobflow.readers.records.named import NamedFormat, narrowed, one_string, shaped
from blobflow.readers.stores.base import Store, show_key
from blobflow.readers.stores.npy import array_in
from blobflow.runtime.coercion import blob_array
from blobflow.runtime.spec import Field
from blobflow.runtime.values import Array

if TYPE_CHECKING:
    from blobflow.readers.records.pieces import KernelParser

_INTEGER = re.compile(rb"\s*([+-]?[0-9]{1,18})\s*")
_BYTE_ORDER_MARK = "\ufeff".encode()


def _form(field: Field) -> str:
    """How a file is decoded. Declared as a string, any file but a text comes as it is."""
    suffix = field.name.rpartition(".")[2]
    if field.dtype == STRING:
        return "txt" if suffix == "txt" else ""
    return suffix if suffix in ("cls", "npy") or suffix == "txt" and field.dtype is None else ""


class TarSampleFormat(NamedFormat):
    """`cls` is an integer, `txt` UTF-8 text and `npy` an array. Any other file is a string."""

    noun = "member"
    framed = True

    def members(self, record: bytes) -> Mapping[str, Any]:
        from blobflow.readers.stores import tar_kernels as kernels

        members: dict[str, bytes | None] = {}  # None for an extension that is there twice
        address, at, what = np.frombuffer(record, np.uint8).ctypes.data, 0, kernels.OTHER
        while at < len(record) and what in (kernels.MEMBER, kernels.OTHER):
            what, at, start, size, name, name_end, _ = kernels.member_in(address, len(record), at)
            if what == kernels.CUT and start:
                path = show_key(record[name:name_end])
                raise DataError(f"the tar is cut short: {path} has {len(record) - start} of its {size} bytes")
            stem, dot, extension = record[name:name_end].rpartition(b"/")[2].partition(b".")
            if what == kernels.MEMBER and stem and dot:
                key = extension.lower().decode(errors="surrogateescape")
                members[key] = None if key in members else record[start : start + size]
        if what == kernels.SPARSE:
            raise DataError("a member is stored as a sparse file, which is not read", "pack the tar without --sparse")
        if len(record) % kernels.BLOCK or not record:
            raise DataError("the tar is cut short, or the file is not a tar")
        if what not in (kernels.MEMBER, kernels.OTHER) or not members:
            raise DataError("the tar is damaged or cut short: a member's header cannot be read")
        return members

    def decode(self, member: bytes | None, field: Field) -> Array:
        form = _form(field)
        try:
            if member is None:
                raise DataError("the sample has it twice")
            if form == "npy":
                array = blob_array(array_in(np.frombuffer(member, np.uint8)))
                # A field of strings holds whole files, so that is what such a member must be learnt as.
                return one_string(member) if array.dtype == STRING else narrowed(array, field)
            if form:
                member = member.removeprefix(_BYTE_ORDER_MARK)
            if form == "cls":
                if not (match := _INTEGER.fullmatch(member)):
                    raise DataError(f"{member[:40]!r} is not a whole number", "declared as a STRING, it comes as it is")
                return shaped(narrowed(np.array([int(match[1])]), field), field)
            if form == "txt":
                member.decode()
        except UnicodeDecodeError as error:
            raise DataError(
                f'member "{field.name}" is not UTF-8: {error.reason} at byte {error.start}',
                "declared as UINT8 with dims: [-1], it comes as it is",
            ) from None
        except DataError as error:
            raise DataError(f'member "{field.name}": {error.message}', error.hint) from None
        as_array = field.dtype == np.uint8
        return shaped(np.frombuffer(member, np.uint8) if as_array else one_string(member).reshape(1), field)

    def is_text(self, field: Field) -> bool:
        return _form(field) == "txt"

    def may_have_others(self, store: Store, fields: Fields) -> Iterable[int]:
        from blobflow.readers.records.tar_sample_kernels import find_others

        return self.parser(fields).found_by(find_others, store)

    def parser(self, fields: Fields) -> "KernelParser":
        from blobflow.readers.records import tar_sample_kernels as kernels
        from blobflow.readers.records.pieces import KernelParser

        forms = {"cls": kernels.CLS, "txt": kernels.TXT, "npy": kernels.NPY, "": kernels.BYTES}
        descriptions = np.frombuffer("".join(f"{field.dtype.str:3.3}" for field in fields).encode(), np.uint8)
        return KernelParser(
            self, fields, kernels.locate, descriptions.reshape(-1, 3), forms=[forms[_form(field)] for field in fields]
        )
