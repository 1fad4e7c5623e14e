"""Operators' arguments: one annotated line gives the proto type, default, range check and documentation."""

import dataclasses
import functools
import os
import types
import typing
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import MISSING, dataclass
from typing import Any, Literal

import numpy as np

from blobflow.proto import Argument, NetDef
from blobflow.proto.errors import Error, NetError, NetWarning, did_you_mean, nearest, raise_all
from blobflow.proto.limits import check_limits
from blobflow.proto.tensors import DATA_TYPES, dtype_name, dtype_of, from_array, string_array, to_array
from blobflow.runtime.memory.coercion import refuse_missing

# Caffe2's model builders put these on operators of every type. None of them changes a result.
TUNING_HINTS = {
    "algo", "convolution_transform_strategy", "cudnn_exhaustive_search", "cudnn_state", "deterministic",
    "enable_tensor_core", "engine", "exhaustive_search", "float16_compute", "force_algo", "force_algo_dgrad",
    "force_algo_fwd", "force_algo_wgrad", "net_pos", "order", "shared_buffer", "training_mode", "use_cudnn",
    "ws_nbytes_limit",
}  # fmt: skip

_SCALARS: dict[Any, str] = {int: "i", bool: "i", float: "f", str: "s", bytes: "s", NetDef: "n"}
_LISTS: dict[Any, str] = {int: "ints", float: "floats", str: "strings", bytes: "strings", NetDef: "nets"}
_NOUNS: dict[Any, str] = {
    int: "int", bool: "bool", float: "float", str: "str", bytes: "bytes", NetDef: "net", np.ndarray: "array",
}  # fmt: skip
_DATA_TYPE_NAMES = ("dtype", "to")  # of the arguments that hold a DataType


class ArgumentError(NetError, TypeError):
    """A Python call names an argument that the operator lacks, or gives one a value of the wrong type."""


def arg(*, default: Any = MISSING, doc: str, ge: float | None = None, le: float | None = None) -> Any:
    """Declares an argument of an operator, as the value of an annotated attribute of its class.

    The annotation is int, bool, float, str, bytes, NetDef, a Literal of choices, `tuple[int, ...]` and the
    like, `np.ndarray` for a long list of any type, or a union of these and None.

    Parameters
    ----------
    default : optional
        The value where a net gives none. Without a default, the argument is required.
    doc : str
        The description that `blobflow ops` and error messages show.
    ge, le : float, optional
        The least and the greatest value of a number, or of each item of a list.

    Examples
    --------
    >>> class Shift(bf.Elementwise):
    ...     by: float = bf.arg(default=1.0, ge=0, doc="What is added.")
    >>> Shift(by=2.0)
    Shift(by=2.0)
    """
    return dataclasses.field(default=default, metadata={"doc": doc, "ge": ge, "le": le})


@dataclass(frozen=True)
class Parameter:
    """What `arg` declared."""

    name: str
    types: dict[str, Any]  # the Python type of an item, by the field of Argument that holds it
    choices: tuple[Any, ...]
    default: Any
    doc: str
    ge: float | None
    le: float | None

    def check(self, value: Any) -> None:
        if value is None or isinstance(value, np.ndarray):
            return
        if self.choices and value not in self.choices:
            options = [str(choice) for choice in self.choices]
            raise NetError(
                f"{self.name} must be one of {', '.join(options)}, not {value!r}", did_you_mean(str(value), options)
            )
        for item in value if isinstance(value, tuple) else (value,):
            if self.ge is not None and not item >= self.ge:
                raise NetError(f"{self.name} must be at least {self.ge}, not {item}")
            if self.le is not None and not item <= self.le:
                raise NetError(f"{self.name} must be at most {self.le}, not {item}")

    def decode(self, argument: Argument) -> Any:
        held = {field.name: value for field, value in argument.ListFields() if field.name != "name"}
        if list(held) == ["t"] and np.ndarray in self.types.values():
            return to_array(argument.t).reshape(-1)
        if not held:  # an empty list leaves no trace
            held = {field: [] for field in self.types if field in _LISTS.values()}
        elif len(held) > 1:
            raise NetError(f'argument "{self.name}" has more than one value: {" and ".join(held)}')
        field = next(iter(held), None)
        if field not in self.types:
            raise NetError(
                f'argument "{self.name}" is given as {field or "no value"}, but takes {" or ".join(self.types)}',
                f'write arg {{ name: "{self.name}"  {next(iter(self.types))}: ... }}',
            )
        kind, value = self.types[field], held[field]
        if kind is np.ndarray:
            if field == "strings":
                return string_array(value)
            return np.array(value, np.float32 if field == "floats" else np.int64)
        if field in _LISTS.values():
            return tuple(self._item(kind, item) for item in value)
        return self._item(kind, value)

    def _item(self, kind: Any, item: Any) -> Any:
        if kind is str:
            return item.decode(errors="surrogateescape")  # a path need not be UTF-8
        if kind is NetDef:
            return deepcopy(item)  # the caller may go on editing its own
        return kind(item)

    @property
    def takes(self) -> str:
        """Its type, in Python's words."""
        options = [
            f"list of {_NOUNS[kind]}" if field in _LISTS.values() and kind is not np.ndarray else _NOUNS[kind]
            for field, kind in self.types.items()
        ]
        return " or ".join(map(repr, self.choices) if self.choices else dict.fromkeys(options))

    @property
    def takes_lists(self) -> bool:
        return not self.types.keys().isdisjoint(_LISTS.values())

    def encode(self, value: Any) -> Argument:
        """An Argument for a Python value, in the field that this parameter reads."""
        if np.ndarray in self.types.values():
            return self._encode_array(value)
        if _is_dtype(value) or (isinstance(value, str) and self.name in _DATA_TYPE_NAMES and "s" not in self.types):
            value = self._data_type(as_dtype(value))
        given = encode_argument(self.name, value)
        held = [(field.name, item) for field, item in given.ListFields() if field.name != "name"]
        if not held and self.takes_lists:  # an empty list
            return given
        for field, item in held:
            if field in self.types:
                return given
            for wider in _WIDER.get(field, ()):
                if wider in self.types:
                    wraps = field in _SCALARS.values() and wider in _LISTS.values()
                    widened: dict[str, Any] = {wider: [item] if wraps else item}
                    return Argument(name=self.name, **widened)
        raise ArgumentError(f'argument "{self.name}" takes {self.takes}, not {value!r:.80}')

    def _data_type(self, dtype: np.dtype[Any]) -> int | str:
        """Caffe2 reads a DataType's number, so that is preferred to its name."""
        return DATA_TYPES[dtype] if "i" in self.types else dtype_name(dtype)

    def _encode_array(self, value: Any) -> Argument:
        refuse_missing(value)
        if isinstance(value, np.ndarray) and value.dtype == np.float64:
            with np.errstate(over="ignore"):
                if not np.array_equal(value.astype(np.float32), value, equal_nan=True):
                    return Argument(name=self.name, t=from_array(value))  # `floats` would round it
        return encode_argument(self.name, np.asarray(value, object).reshape(-1).tolist())


# The fields that can hold another's value: an int is also a float, and one item is also a list.
_WIDER = {"i": ("f", "ints", "floats"), "f": ("floats",), "s": ("strings",), "n": ("nets",), "ints": ("floats",)}


def _is_dtype(value: Any) -> bool:
    return isinstance(value, np.dtype | type) or type(value).__name__ == "dtype"  # the last is PyTorch's


def as_dtype(value: Any) -> np.dtype[Any]:
    """A blob's dtype for NumPy's or PyTorch's, for a Python type, or for a DataType's number or name."""
    if isinstance(value, int | str):
        return dtype_of(value)
    if not _is_dtype(value):
        raise ArgumentError(f"{value!r:.80} is not a dtype")
    if not isinstance(value, np.dtype | type):
        return dtype_of(str(value).rpartition(".")[2])
    try:
        dtype = np.dtype(value)
    except TypeError:  # an abstract one, such as np.floating
        raise ArgumentError(f"{value!r:.80} is not a dtype") from None
    if dtype.kind in "SUT":
        return dtype_of("string")
    if dtype not in DATA_TYPES:
        raise ArgumentError(f"a blob cannot hold {dtype.name}", f"it holds {', '.join(map(dtype_name, DATA_TYPES))}")
    return dtype


def _parameters(operator: type) -> dict[str, Parameter]:
    hints = typing.get_type_hints(operator)
    found = {}
    for field in dataclasses.fields(operator):
        if "doc" in field.metadata:
            kinds, choices = _proto_types(hints[field.name])
            found[field.name] = Parameter(field.name, kinds, choices, field.default, **field.metadata)
    return found


parameters: Callable[[type], dict[str, Parameter]] = functools.cache(_parameters)


def _proto_types(annotation: Any) -> tuple[dict[str, Any], tuple[Any, ...]]:
    is_union = typing.get_origin(annotation) in (types.UnionType, typing.Union)
    kinds: dict[str, Any] = {}
    choices: tuple[Any, ...] = ()
    for option in typing.get_args(annotation) if is_union else (annotation,):
        origin, inner = typing.get_origin(option) or option, typing.get_args(option)
        if origin is Literal:
            kinds |= {_SCALARS[type(choice)]: type(choice) for choice in inner}
            choices += inner
        elif origin is tuple:
            kinds[_LISTS[inner[0]]] = inner[0]
        elif origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray":
            kinds |= dict.fromkeys(("floats", "ints", "strings"), np.ndarray)
        elif option in _SCALARS:
            kinds[_SCALARS[option]] = option
        elif option is not type(None):
            raise TypeError(f"an argument cannot be of type {option}; see blobflow.arg")
    return kinds, choices


def decode_arguments(operator: Any, arguments: Iterable[Argument]) -> dict[str, Any]:
    """The keywords for an operator's class. Raises every mistake among the arguments."""
    known = parameters(operator)
    seen: dict[str, Argument] = {}
    values, errors = {}, []
    for argument in arguments:
        name = argument.name
        try:
            if seen.setdefault(name, argument) is not argument:
                if seen[name] != argument:
                    raise NetError(f'argument "{name}" is given twice, with different values')
            elif name in known:
                values[name] = known[name].decode(argument)
                known[name].check(values[name])
            else:
                _refuse_unknown(operator, argument)
        except NetError as error:
            errors.append(error)
    misspelt = {nearest(name, known) for name in seen if name not in known} if errors else set()
    for name, parameter in known.items():
        if parameter.default is MISSING and name not in seen and name not in misspelt:
            errors.append(NetError(f'argument "{name}" is required', parameter.doc))
    raise_all(errors)
    return values


def _refuse_unknown(operator: Any, argument: Argument) -> None:
    name, known = argument.name, parameters(operator)
    if name in operator.unsupported:
        if argument.i or argument.f or argument.s or any(argument.ints) or any(argument.floats) or argument.strings:
            raise NetError(f'argument "{name}" is not implemented')
    elif operator.from_caffe2 and (name in TUNING_HINTS or name in operator.ignored):
        pass
    elif not operator.from_caffe2 or nearest(name, known, cutoff=0.8):
        raise unknown_argument(name, known)
    else:
        warnings.warn(f'{operator.__name__} ignores its argument "{name}"', NetWarning, stacklevel=1)


def unknown_argument(name: str, known: Collection[str]) -> Error:
    takes = f"its arguments are {', '.join(known)}" if known else "it takes no arguments"
    return ArgumentError(f'unknown argument "{name}"', did_you_mean(name, known, takes))


def encode_arguments(operator: Any, values: Mapping[str, Any]) -> list[Argument]:
    """The Arguments for a Python call's keywords, by the operator's schema. None stands for the default.

    A call is new code, so an argument that a Caffe2 net would only be warned about is an error.
    """
    known, arguments = parameters(operator), []
    for name, value in values.items():
        tolerated = name in operator.unsupported or operator.from_caffe2 and name in (*TUNING_HINTS, *operator.ignored)
        if name not in known and not tolerated:
            raise unknown_argument(name, known)
        if value is not None:
            arguments.append(known[name].encode(value) if name in known else encode_argument(name, value))
    return arguments


def encode_argument(name: str, value: Any) -> Argument:
    """An Argument for a Python value, by the value's own type."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.reshape(-1).tolist() if value.ndim else value.item()
    is_list = isinstance(value, list | tuple | range)
    items = value if is_list else [value]
    kinds = set(map(type, items))
    if not kinds <= _LISTS.keys() - {str, NetDef}:
        items = list(map(_plain, items))
        kinds = set(map(type, items))
    kind = float if kinds == {int, float} else int if not kinds else kinds.pop() if len(kinds) == 1 else None
    if kind not in _LISTS:
        raise ArgumentError(f'argument "{name}" cannot be {value!r:.80}')
    try:
        return Argument(name=name, **({_LISTS[kind]: items} if is_list else {_SCALARS[kind]: items[0]}))
    except ValueError as error:
        raise NetError(f'argument "{name}": {error!s:.80}') from None


def _plain(item: Any) -> Any:
    """The item as a type that an Argument holds, if it stands for one."""
    if isinstance(item, os.PathLike):
        item = os.fspath(item)
    elif isinstance(item, np.generic):
        item = item.item()
    elif hasattr(item, "to_proto"):
        item = item.to_proto()
    if isinstance(item, NetDef):
        check_limits(item)
    if isinstance(item, str):
        return item.encode(errors="surrogateescape")
    return int(item) if isinstance(item, int) else item
