"""The stand-in for an array. What NumPy would compute on it becomes ONNX nodes."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from onnx import helper

from blobflow.exporters.onnx.tracing import layout
from blobflow.exporters.onnx.tracing.graph import OnnxValue, Type, constant, current_scope, emit, refine
from blobflow.exporters.onnx.tracing.sizes import INT64, Size, dim_of, is_static, named, same, vector
from blobflow.runtime.ir.formula import Untraceable
from blobflow.runtime.ir.spec import SMALL

if TYPE_CHECKING:
    Tensor = Any  # its methods are annotated for its own kind of stand-in
else:
    from blobflow.runtime.native.tracing import Tensor

# A Symbol, or what may take its place in NumPy's functions, whose annotations do not know it.
Operand: TypeAlias = Any

# What takes the place of each NumPy function or ufunc. functions.py fills it.
FUNCTIONS: dict[Any, Callable[..., Any]] = {}
_ON_SIZES = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul}
_ON_SIZES |= {np.floor_divide: operator.floordiv, np.remainder: operator.mod}
_FROM_DATA = "it depends on the values of its input"


def symbol(x: Any, dtype: Any = None) -> Operand:
    """Converts a Symbol, a number, a Size, or a list or array of numbers and Sizes."""
    if not isinstance(x, Symbol):
        array = np.asarray(x)
        if array.dtype.hasobject and all(isinstance(item, int | np.integer | Size) for item in array.flat):
            x = Symbol(vector(list(array.flat))).reshape(array.shape)
        else:
            x = Symbol(constant(array if dtype is None else array.astype(dtype, copy=False)))
    return x if dtype is None else x.astype(dtype)


def node(op_type: str, *inputs: Any, outputs: int | None = None, shape: Any = None, **attributes: Any) -> Operand:
    """Adds an ONNX node, and returns its output, or the list of them if `outputs` gives their number.

    A list among the inputs is an int64 vector. `shape` adds to what ONNX infers of the first output.
    """
    values = [x if x is None else vector(x) if isinstance(x, list | tuple) else symbol(x).value for x in inputs]
    sunk = layout.sunk_transpose(op_type, values, attributes)
    results = [sunk] if sunk else emit(op_type, values, attributes, outputs or 1)
    if shape is not None:
        refine(results[0], tuple(map(dim_of, shape)))
    return Symbol(results[0]) if outputs is None else list(map(Symbol, results))


def as_shape(sizes: Any) -> list[Any]:
    """Accepts a size, or a sequence of them, also as the only one of `*arguments`."""
    sizes = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    return list(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], Iterable) else sizes


class Symbol(Tensor):  # type: ignore[misc]
    """Stands in for an array. Assigning to it, as in `y += b`, gives it a new value, and its other views go stale.

    It is a Tensor so that operators leave out their checks of values, as they do for the CPU backend.
    """

    def __init__(self, value: OnnxValue, writes: list[int] | None = None) -> None:
        self._value, self.dtype = value, value.type.dtype
        self._writes = writes or [0]
        self._seen = self._writes[0]

    @property
    def value(self) -> OnnxValue:
        if self._seen != self._writes[0]:
            raise Untraceable("it writes to a view")
        return self._value

    @property
    def shape(self) -> tuple[Any, ...]:
        return layout.shape_of(self._value)

    @property
    def constant(self) -> Any:
        """The array, or None if only running can tell it."""
        return self.value.constant

    @property
    def elements(self) -> Any:
        """An array of ints and Sizes, if these are a few integers that follow from shapes alone. Else None."""
        if self.constant is not None and self.dtype.kind == "i" and self.constant.size <= SMALL:
            return self.constant.astype(object)
        return self.value.elements

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        if self.constant is None:
            raise Untraceable(_FROM_DATA)
        return np.asarray(self.constant, dtype)

    def __bool__(self) -> bool:
        return bool(self.__array__())

    def __iter__(self) -> Iterator[Operand]:
        return (self[at] for at in range(len(self)))

    def tolist(self) -> Any:
        """Gives Sizes for integers that only running can tell."""
        if self.constant is not None or self.dtype.kind not in "iu":
            return self.__array__().tolist()
        if self.elements is not None:
            return self.elements.tolist()
        flat = self.astype(INT64).reshape(-1)
        sizes = [flat[at : at + 1].value for at in range(len(flat))]
        return np.array(list(map(named, sizes)), object).reshape(self.shape).tolist()

    def item(self) -> Any:
        return self.reshape(1).tolist()[0]

    def decline_where(self) -> None:
        """ONNX has no assertion, so an exported model leaves bad values to the runtime's own checks."""

    def copy(self, order: str = "C") -> Operand:
        return Symbol(self.value)

    def _assign(self, value: Operand) -> Operand:
        self._value = value.astype(self.dtype).value
        self._seen = self._writes[0] = self._writes[0] + 1
        return self

    def astype(self, dtype: Any, order: str = "C", copy: bool = True) -> Operand:
        if (dtype := np.dtype(dtype)) == self.dtype:
            return self.copy()
        if self.constant is not None:
            with np.errstate(all="ignore"):
                return symbol(self.constant, dtype)
        keeps_sizes = self.elements is not None and dtype.kind == "i" and dtype.itemsize >= 4
        if keeps_sizes and dtype == INT64:
            return symbol(self.elements)
        result = node("Cast", self, to=helper.np_dtype_to_tensor_dtype(dtype))
        if keeps_sizes and result.value.scope is current_scope():
            result.value.elements = self.elements
        return result

    def reshape(self, *shape: Any) -> Operand:
        result = layout.reshaped(self.value, as_shape(shape))
        if self.value.elements is not None and result.scope is current_scope():
            result.elements = self.value.elements.reshape(layout.shape_of(result))
        return Symbol(result, self._writes)

    def ravel(self) -> Operand:
        return self.reshape(-1)

    def transpose(self, *axes: Any) -> Operand:
        order = [axis % self.ndim for axis in as_shape(axes) or reversed(range(self.ndim))]
        return Symbol(layout.transposed(self.value, order), self._writes)

    T = property(transpose)

    def broadcast_to(self, shape: Sequence[Any]) -> Operand:
        if len(shape) == self.ndim and all(map(same, shape, self.shape)):
            return self.copy()
        if self.constant is not None and self.size == 1 and not self.dtype.hasobject:
            return node("ConstantOfShape", list(shape), value=self.constant.reshape(1), shape=shape)
        return node("Expand", self, list(shape), shape=shape)

    def take(self, indices: Any, axis: int) -> Operand:
        indices = symbol(indices)
        return node("Gather", self, indices if indices.dtype == np.int32 else indices.astype(INT64), axis=axis)

    def clip(self, low: Any, high: Any) -> Operand:
        return np.minimum(np.maximum(self, low), high)

    def __getitem__(self, key: Any) -> Operand:
        """Takes a basic index, or one array among slices."""
        items = self._by_axis(key)
        given = [item for item in items if item is not None]
        picks = {axis: symbol(item) for axis, item in enumerate(given) if not isinstance(item, slice)}
        if any(pick.ndim for pick in picks.values()) and (len(picks) > 1 or len(given) < len(items)):
            raise Untraceable("it indexes with several arrays")
        y = Symbol(layout.sliced(self.value, {at: x for at, x in enumerate(given) if at not in picks}))
        for axis, pick in reversed(picks.items()):
            y = y.take(np.flatnonzero(pick) if pick.dtype == bool else pick, axis)
        if len(given) < len(items):
            sizes = iter(y.shape)
            y = y.reshape([1 if x is None else next(sizes) for x in items if x is None or isinstance(x, slice)])
        return Symbol(y.value, self._writes)

    def __setitem__(self, key: Any, value: Any) -> None:
        items = self._by_axis(key)
        part = symbol(value, self.dtype).broadcast_to(self[key].shape)
        cut = [at for at, item in enumerate(items) if not _is_whole(item)]
        if not cut:
            self._assign(part)
        elif len(cut) == 1 and isinstance(span := items[axis := cut[0]], slice) and span.step is None:
            start = 0 if span.start is None else span.start
            before, rest = self[*items[:axis], :start], self[*items[:axis], start:]
            after = rest[*items[:axis], part.shape[axis] :]
            parts = [x for x in (before, part, after) if x is part or not same(x.shape[axis], 0)]
            self._assign(node("Concat", *parts, axis=axis, shape=self.shape))
        else:
            cells = arange(self.size).reshape(self.shape)[key].reshape(-1)
            self._assign(node("ScatterElements", self.reshape(-1), cells, part.reshape(-1)).reshape(self.shape))

    def reduced(self, op_type: str, axis: Any, keepdims: bool) -> Operand:
        if not (axes := normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)):
            return abs(self) if op_type in ("ReduceL1", "ReduceL2") else self.copy()
        return node(op_type, widest(self), list(axes), keepdims=int(keepdims)).astype(self.dtype)

    def _reduced(self, kind: str, axis: Any, keepdims: bool) -> Operand:
        return self.reduced(f"Reduce{kind.title()}", axis, keepdims)

    def mean(self, axis: Any = None, keepdims: bool = False) -> Operand:
        return self.astype(np.zeros(1, self.dtype).mean().dtype).reduced("ReduceMean", axis, keepdims)

    def any(self, axis: Any = None, keepdims: bool = False) -> Operand:
        return self.astype(bool).sum(axis, keepdims=keepdims) > 0

    def all(self, axis: Any = None, keepdims: bool = False) -> Operand:
        return ~(~self.astype(bool)).any(axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> Operand:
        return node("ArgMax", widest(self), axis=axis % self.ndim, keepdims=int(keepdims))

    def _applied(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Any) -> Operand:
        if method != "__call__" or options or ufunc not in FUNCTIONS:
            raise Untraceable(f"it calls numpy.{ufunc.__name__}")
        *taken, result = ufunc.resolve_dtypes((*map(_promoted_as, inputs), None))
        operands = list(map(symbol, inputs, taken))
        if all(x.constant is not None for x in operands):
            with np.errstate(all="ignore"):
                return symbol(ufunc(*(x.constant for x in operands)))
        if ufunc in _ON_SIZES and all(x.elements is not None for x in operands):
            return symbol(np.frompyfunc(_ON_SIZES[ufunc], 2, 1)(*(x.elements for x in operands)), result)
        return FUNCTIONS[ufunc](*operands).astype(result)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function not in FUNCTIONS:
            raise Untraceable(f"it calls numpy.{function.__name__}")
        return FUNCTIONS[function](*inputs, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Untraceable(f"it uses an array's {name}")


def _is_whole(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _promoted_as(x: Any) -> Any:
    """A Size is promoted as a Python int is."""
    return int if isinstance(x, Size) else np.dtype(bool) if type(x) is bool else getattr(x, "dtype", type(x))


def widest(x: Operand) -> Operand:
    """Converts bools and narrow integers to int32, since runtimes have few kernels for them."""
    return x.astype(np.int32) if x.dtype.kind in "biu" and x.dtype.itemsize < 4 else x


def arange(start: Any, stop: Any = None, dtype: Any = INT64) -> Operand:
    start, stop = (0, start) if stop is None else (start, stop)
    if is_static(start, stop):
        return symbol(np.arange(start, stop, dtype=dtype))
    bounds = [symbol(bound).value for bound in (start, stop, 1)]
    return Symbol(emit("Range", bounds, {}, [Type(INT64, (dim_of(stop - start),))])[0]).astype(dtype)


def full(shape: Any, value: Any, dtype: Any = None) -> Operand:
    return symbol(value, dtype).broadcast_to(as_shape(shape))


def zeros(shape: Any, dtype: Any = float) -> Operand:
    return full(shape, 0, dtype)
