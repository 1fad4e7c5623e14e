"""Reads raw fields of uint32, which no blob can hold: as int32, which the net then widens to int64."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from blobflow.proto import NetDef
from blobflow.workspace.pipeline import set_arguments


def as_signed(fields: Iterable[Any]) -> tuple[list[Any], list[str]]:
    """Returns the entries of `fields=` with int32 in the place of uint32, and the names of those that had it."""
    pairs = [(field, isinstance(field, Mapping) and _is_uint32(field.get("dtype"))) for field in fields]
    signed = [{**field, "dtype": "int32"} if is_unsigned else field for field, is_unsigned in pairs]
    return signed, [field.get("name") for field, is_unsigned in pairs if is_unsigned]


def _is_uint32(dtype: Any) -> bool:
    return str(getattr(dtype, "__name__", dtype)).lower() == "uint32"


def add_widening(net: NetDef, blobs: Sequence[str]) -> None:
    """Appends the operators that turn these blobs of int32 into the int64 values of their bits."""
    for blob in blobs:
        set_arguments(net.op.add(type="Cast", input=[blob], output=[blob]), {"to": "int64"})
        set_arguments(
            net.op.add(type="Mod", input=[blob], output=[blob]), {"divisor": 1 << 32, "sign_follow_divisor": 1}
        )
