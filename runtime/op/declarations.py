"""A net's `var` declarations as specs."""

import math
from collections import Counter
from typing import Any

from blobflow.proto import Argument, FieldDef, VarDef
from blobflow.proto.errors import DTypeError, NetError, ShapeError
from blobflow.proto.tensors import DATA_TYPES, MAX_RANK, dtype_of
from blobflow.runtime.ir.dims import check_size, shapes_conflict
from blobflow.runtime.ir.spec import Field, Kind, Spec
from blobflow.runtime.op.arguments import encode_argument


def declared_spec(var: VarDef) -> Spec:
    if not var.name:
        raise NetError("a var needs the name of the blob that it declares")
    kind = Kind(VarDef.Kind.Name(var.kind))
    if var.field and not var.HasField("kind"):
        kind = Kind.READER
    if kind is Kind.TENSOR:
        if var.field:
            raise NetError("a TENSOR has no fields", "use kind: READER")
        dims = _dims(var)
        shape = ("N" if dims[0] is None and not var.lod_level else dims[0], *dims[1:]) if dims else None
        return Spec(shape, dtype_of(var.dtype) if var.dtype else None, layout=var.layout, lod_level=var.lod_level)
    if var.dtype or var.dims or var.layout or var.lod_level:
        raise NetError(f"a {kind} has no dtype, dims, layout or lod_level of its own", "put them in a field { ... }")
    fields = tuple(_field(field, i) for i, field in enumerate(var.field))
    names = [field.name for field in fields]
    if len(set(names)) < len(names):
        raise NetError(f'two fields are named "{Counter(names).most_common(1)[0][0]}"')
    return Spec(kind=kind, fields=fields or None, batch="N" if kind is Kind.READER else None)


def _dims(declared: VarDef | FieldDef) -> tuple[int | None, ...]:
    if any(dim < -1 for dim in declared.dims) or len(declared.dims) > MAX_RANK:
        raise NetError(f"dims must be at most {MAX_RANK} sizes, with -1 for one that varies")
    if not 0 <= declared.lod_level <= MAX_RANK - len(declared.dims):
        raise NetError(f"lod_level {declared.lod_level} is out of range")
    dims = tuple(None if dim < 0 else dim for dim in declared.dims)
    check_size(dims)
    return dims


def _field(field: FieldDef, index: int) -> Field:
    name, dims, levels = field.name or f"field{index}", _dims(field), field.lod_level
    if levels:
        # The leading -1s of a sequence may be left out.
        stated = next((i for i, dim in enumerate(dims[:levels]) if dim is not None), min(levels, len(dims)))
        dims = (None,) * (levels - stated) + dims
        if None in dims[levels:]:
            raise NetError(f'the rows of field "{name}" must have one shape, since it has a lod_level')
    if field.layout and len(field.layout) != len(dims):
        raise NetError(
            f'field "{name}" has {len(dims)} dimensions, but its layout "{field.layout}" names another number'
        )
    return Field(name, dtype_of(field.dtype) if field.dtype else None, dims, field.layout, levels, _default(field))


def _default(field: FieldDef) -> tuple[int | float | bytes, ...] | None:
    if not field.HasField("default"):
        return None
    given = {member.name: value for member, value in field.default.ListFields()}
    if len(given) > 1 or given.keys() - {"i", "f", "s", "ints", "floats", "strings"}:
        raise NetError(f'the default of field "{field.name}" takes one of i, f, s, ints, floats and strings')
    values = next(iter(given.values()), ())
    if isinstance(values, int | float | bytes):
        values = [values]
    return tuple(value if value == value else math.nan for value in values)  # one NaN, so that fields compare equal


def field_def(field: Field) -> FieldDef:
    """The declaration that gives this field."""
    data_type: Any = DATA_TYPES.get(field.dtype)
    return FieldDef(
        name=field.name,
        dtype=data_type,
        dims=[-1 if dim is None else dim for dim in field.dims],
        layout=field.layout or None,
        lod_level=field.lod_level or None,
        default=None if field.default is None else default_of(field.default),
    )


def default_of(value: Any) -> Argument:
    argument = encode_argument("default", value)
    argument.ClearField("name")
    return argument


def apply_declaration(name: str, declared: Spec, actual: Spec) -> Spec:
    """Checks a value against its declaration, and adds what only the declaration says."""
    if actual.kind is Kind.UNKNOWN:
        return actual
    problem = f'"{name}" is declared as {declared}, but is {actual}'
    if declared.kind is not actual.kind:
        raise DTypeError(problem)
    if declared.kind is not Kind.TENSOR:
        return actual if actual.fields or not declared.fields else actual.but(fields=declared.fields)
    if declared.dtype is not None and actual.dtype is not None and declared.dtype != actual.dtype:
        raise DTypeError(problem)
    if declared.shape is not None and actual.shape is not None and shapes_conflict(declared.shape, actual.shape):
        raise ShapeError(problem)
    if declared.lod_level and declared.lod_level != actual.lod_level:
        raise ShapeError(problem, "feed its offsets with lod=")
    return actual.but(layout=declared.layout) if declared.layout else actual


def is_nameable(field: Field) -> bool:
    """Whether a net can declare it. A name from a file need not be UTF-8."""
    return bool(field.name) and field.name.encode(errors="replace").decode() == field.name
