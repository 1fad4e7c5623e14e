"""How a Python call becomes an operator. `bf.Net` and `bf.ops` follow the same rules."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import MISSING
from typing import Any, Self

import numpy as np

from blobflow.operators.tensor.copies import Copy
from blobflow.operators.tensor.fills import GivenFill
from blobflow.proto import OpDef
from blobflow.proto.errors import DeviceError, DTypeError, Error, Mistakes, NetError, counted, did_you_mean
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.ir.spec import DType, Kind, Spec
from blobflow.runtime.ir.values import Array
from blobflow.runtime.memory.coercion import as_array
from blobflow.runtime.op.arguments import ArgumentError, as_dtype, decode_arguments, encode_arguments, parameters
from blobflow.runtime.op.base import Operator, Port, match_ports
from blobflow.runtime.transforms.reading import Reading


class Outputs(tuple[Any, ...]):
    """An operator's results, by position or by name: `y, mask = out`, `out["mask"]`, `out.mask` or `dict(out)`."""

    _names: tuple[str, ...]

    def __new__(cls, values: Iterable[Any], names: Iterable[str] = ()) -> Self:
        outputs = super().__new__(cls, values)
        outputs._names = tuple(names)
        return outputs

    def keys(self) -> tuple[str, ...]:
        return self._names

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key not in self._names:
            raise _NoSuchOutput(f'there is no output "{key}"', f"the outputs are {', '.join(self._names)}")
        return super().__getitem__(self._names.index(key))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._names:
            raise AttributeError(f'there is no output "{name}"')
        return self[name]

    def __repr__(self) -> str:
        return f"Outputs({', '.join(f'{name}={value!r}' for name, value in zip(self._names, self, strict=True))})"


class _NoSuchOutput(Error, KeyError):
    pass


def results(values: Sequence[Any], names: Sequence[str]) -> Any:
    """What a call returns: nothing, its one result, or all of them."""
    return Outputs(values, names) if len(values) > 1 else values[0] if values else None


@contextlib.contextmanager
def errors_at(place: str) -> Iterator[None]:
    """Sets the place of errors to the user's call, instead of the one-operator net that implements it."""
    try:
        yield
    except Error as error:
        raise placed_at(place, error) from error.__cause__


def placed_at(place: str, error: Error) -> Error:
    error = error.errors[0] if isinstance(error, Mistakes) else error
    error.place = place
    return error


def backend_of(kind: type[Operator], device: str) -> str:
    """Returns "cpu", "gpu", or "mixed" for an operator that takes host data and puts its results on the GPU."""
    if device == "cpu":
        return "cpu"
    if kind.host_only:
        raise DeviceError(f'{kind.__name__} runs only on the CPU, and not on device "{device}"', "leave device out")
    return "mixed" if takes_host_data(kind) else "gpu"


def takes_host_data(kind: type[Operator]) -> bool:
    return kind.host_only or kind.mixed


def input_device(kind: type[Operator], port: Port, device: str) -> str:
    """Returns the device on which an operator that runs on `device` needs an input."""
    return "cpu" if port.host or takes_host_data(kind) else device


def check_input_device(kind: type[Operator], port: Port, device: str, held_on: str, hint: str) -> None:
    """Refuses a GPU input that the operator needs on another device.

    Host data is uploaded implicitly, but a copy from a GPU synchronises with it, so only a copy operator may make one.
    """
    needed = input_device(kind, port, device)
    if held_on not in ("cpu", needed) and not port.anywhere and not issubclass(kind, Copy):
        where = "the host" if needed == "cpu" else needed
        raise DeviceError(f"{port.name} is on {held_on}, but {kind.__name__} takes it on {where}", hint)


def op_def(
    kind: type[Operator], arguments: Mapping[str, Any], inputs: Iterable[str] = (), outputs: Iterable[str] = ()
) -> OpDef:
    """Returns an OpDef with these arguments and blobs. A random operator also takes `seed`."""
    op, arguments = OpDef(type=kind.__name__, input=inputs, output=outputs), dict(arguments)
    if "seed" not in parameters(kind) and not kind.pure and (seed := arguments.pop("seed", None)) is not None:
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 1 << 32:
            raise ArgumentError(f"seed must be a whole number from 0 to 2**32 - 1, not {seed!r}")
        op.device_option.random_seed = int(seed)
    if issubclass(kind, GivenFill) and is_python_numbers(values := arguments.get("values")):
        dtype = as_dtype(getattr(kind, "own_dtype", None) or arguments.get("dtype") or "float")
        arguments["values"] = typed_numbers(values, None, dtype) if dtype.kind == "f" else values
    op.arg.extend(encode_arguments(kind, arguments))
    return op


def in_port_order(
    kind: type[Operator], positional: Sequence[Any], by_name: Mapping[str, Any], arguments: Mapping[str, Any]
) -> list[Any]:
    """Merges a call's positional inputs with those given by port name, in port order.

    An input that is skipped before a later one takes the number in the argument of the same name, if there is one.
    """
    inputs, names = list(positional), [port.name for port in kind.inputs]
    for name in by_name.keys() - set(names):
        listed = f"its inputs are {', '.join(names)}" if names else "it takes no inputs"
        raise ArgumentError(f'it has no input "{name}"', did_you_mean(name, names, listed))
    for position, name in enumerate(names):
        if by_name.get(name) is None:
            continue
        if position < len(positional):
            raise ArgumentError(f'input "{name}" is given twice')
        for skipped in names[len(inputs) : position]:
            number = arguments.get(skipped)
            number = getattr(parameters(kind).get(skipped), "default", None) if number is None else number
            if not isinstance(number, int | float | np.generic):
                raise ArgumentError(f'input "{name}" cannot be given without "{skipped}"')
            inputs.append([number])
        inputs.append(by_name[name])
    while inputs and inputs[-1] is None:  # an optional input that is left out
        inputs.pop()
    return inputs


def port_names(ports: Sequence[Port]) -> list[str]:
    """A distinct name for each blob. Those of a variadic port are numbered."""
    first = next((i for i, port in enumerate(ports) if port.variadic), 0)
    return [f"{port.name}_{i - first}" if port.variadic else port.name for i, port in enumerate(ports)]


def field_names(kind: type[Operator], source: Spec) -> list[str]:
    """Returns the names of the fields that a reading operator outputs, or [] for any other or if they are unknown."""
    if not (issubclass(kind, Reading) and kind.outputs[0].variadic):
        return []
    fields = source.source.fields(source.fields) if source.kind is Kind.DB and source.source else source.fields
    return [field.name for field in fields or ()]


def output_names(kind: type[Operator], op: OpDef, count: int | None, fields: Sequence[str] = ()) -> list[str]:
    """Returns the names of `count` outputs. By default there is one for each field, split or required port."""
    if fields and count in (None, len(fields)):
        return list(fields)
    if count is None and any(port.variadic and not port.optional for port in kind.outputs):
        count = len(decode_arguments(kind, op.arg).get("split", ()))
        if not count:
            declare = ", or declare the fields" if issubclass(kind, Reading) else ""
            raise NetError("nothing tells how many outputs it has", f"give outputs= a number or their names{declare}")
    elif count is None:
        count = sum(not port.optional for port in kind.outputs)
    elif count < 0:
        raise NetError(f"it cannot have {counted(count, 'output')}")
    return port_names(match_ports(kind.outputs, count, "output"))


def is_python_numbers(value: Any) -> bool:
    """Whether `value` is a Python number or nested lists of them, which have no dtype of their own."""
    if type(value) in (list, tuple, range):
        return all(map(is_python_numbers, value))
    return type(value) in (bool, int, float)


def dtypes_by_group(ports: Sequence[Port], dtypes: Iterable[DType | None]) -> dict[str, DType]:
    """Returns the first known dtype of each group of ports that `like` ties together, by the group's name."""
    known: dict[str, DType] = {}
    for port, dtype in zip(ports, dtypes, strict=True):
        if dtype is not None:
            known.setdefault(port.like or port.name, dtype)
    return known


def as_stated(array: Array, dtype: DType | None) -> Array:
    """Converts the array to `dtype`, unless that is None. Raises DTypeError if its numbers do not fit."""
    return array if dtype is None or array.dtype == dtype else typed_numbers(array, dtype=dtype)


def typed_numbers(numbers: Any, port: Port | None = None, dtype: DType | None = None) -> Array:
    """Converts Python numbers to `dtype`, or by default to float32, int64 or bool as the port allows.

    Raises DTypeError if they do not fit.
    """
    try:
        given = np.array(numbers)
    except ValueError:
        raise DTypeError("nested lists of numbers must have equal lengths", "give a list of arrays instead") from None
    if given.dtype.kind == "f" and (dtype is None or dtype.kind != "f"):  # NumPy may have rounded large integers
        given = as_array(numbers)
    if dtype is None:
        natural = np.dtype({"f": np.float32, "b": bool}.get(given.dtype.kind, np.int64))
        allowed = port.dtypes if port and port.dtypes and natural not in port.dtypes else (natural,)
        dtype = next((option for option in allowed if option.kind == natural.kind), allowed[0])
    with np.errstate(all="ignore"), contextlib.suppress(OverflowError, ValueError):
        array = given.astype(dtype)
        fits = np.isfinite(array) == np.isfinite(given.astype(float)) if dtype.kind == "f" else array == given
        if dtype.kind != "O" and np.all(fits):
            return array
    hint = "numbers take the dtype of the other inputs, which Cast can change" if port else ""
    raise DTypeError(f"{numbers!r:.60} does not fit in {dtype_name(dtype)}", hint)


def described(kind: type[Operator]) -> str:
    """Returns an operator's help text, with its ports and arguments."""
    lines = [inspect.cleandoc(kind.__doc__ or kind.__name__), ""]
    for title, ports in (("Inputs", kind.inputs), ("Outputs", kind.outputs)):
        names = [port.name + "..." * port.variadic + " (optional)" * port.optional for port in ports]
        lines.append(f"{title}: {', '.join(names) or 'none'}")
    for name, parameter in parameters(kind).items():
        default = "required" if parameter.default is MISSING else f"default {parameter.default!r}"
        lines.append(f"{name} ({parameter.takes}; {default}): {parameter.doc}")
    return "\n".join(lines)
