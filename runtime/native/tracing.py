"""Traces operators' plain kernels: `run` is called on Tensors, which record what NumPy would compute.

So an operator is written once. What a Tensor cannot do, such as deciding an `if`, raises Untraceable, and the operator
then runs in NumPy.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from blobflow.runtime.devices.base import Cpu
from blobflow.runtime.ir.formula import (
    ALL_PRIMITIVES,
    INEXACT,
    Term,
    Tracer,
    Untraceable,
    check_dtype,
)
from blobflow.runtime.ir.spec import DType
from blobflow.runtime.ir.symbolic import has_symbols, is_symbolic
from blobflow.runtime.ir.values import Array
from blobflow.runtime.native.nodes import (
    ARRAY,
    ASSEMBLE,
    CHECK,
    FILL,
    INPUT,
    KERNEL,
    PLACEHOLDER,
    REDUCTIONS,
    SCAN,
    Node,
)
from blobflow.runtime.native.views import Index, Sizes
from blobflow.runtime.op.registry import cpu_kernel_loaders

F = TypeVar("F", bound=Callable[..., Any])

_ON_BOOLS = {np.bitwise_and: np.logical_and, np.bitwise_or: np.logical_or, np.invert: np.logical_not}

_FOLDED = ("add", "subtract", "multiply", "divide", "cast")  # on numbers, while tracing

_implementations: dict[Callable[..., Any], Callable[..., Any]] = {}


def implements(*functions: Callable[..., Any]) -> Callable[[F], F]:
    """Decorates what runs in place of a NumPy function or a `primitive` when an argument is a Tensor."""

    def register(implementation: F) -> F:
        _implementations.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


def primitive(reference: F) -> F:
    """Decorates a function on arrays that is not traced through, since a kernel `implements` it as a whole."""

    @functools.wraps(reference)
    def dispatch(*arguments: Any, **options: Any) -> Any:
        return (_implementation(dispatch) if Tensor in map(type, arguments) else reference)(*arguments, **options)

    return cast(F, dispatch)


def _implementation(function: Callable[..., Any]) -> Callable[..., Any]:
    if function not in _implementations:
        for load in cpu_kernel_loaders:
            load()
    if function not in _implementations:
        raise Untraceable
    return _implementations[function]


class Trace(Tracer, Cpu):
    """Collects nodes. It is also the device of the operators that it traces, so `op.xp.zeros` gives a Tensor."""

    is_symbolic = True
    primitives: Collection[str] = ALL_PRIMITIVES

    def __init__(self, bfloat16: bool = False) -> None:
        self.bfloat16 = bfloat16  # whether GEMMs may round their operands to that
        self.nodes: list[Node] = []
        self.checks: list[Node] = []
        # Nodes that follow cheaply from constants, and from inputs that may be the same objects at the next run.
        self.invariant: set[Node] = set()
        self.constants: dict[Node, Array | None] = {}  # nodes that never change, with the values of such inputs
        self.notes: dict[Node, Any] = {}  # what a primitive's implementation has learnt, for those of later ones
        self.is_exact = True  # False once a function has been replaced by one that rounds differently
        self.source: Any = None  # the operator that is being traced
        self._known: dict[Hashable, Node] = {}
        self.xp = _Namespace(self)

    def node(self, kind: str, inputs: Sequence["Tensor"], attribute: Any, shape: Sizes, dtype: DType) -> "Tensor":
        key = kind, tuple(tensor.node for tensor in inputs), attribute, shape, dtype
        if (node := self._known.get(key)) is None:
            if 0 in shape:
                raise Untraceable
            node = self._known[key] = Node(*key, len(self.nodes), self.source)
            self.nodes.append(node)
            if self.invariant.issuperset(node.inputs):
                self._classify(node)
        return Tensor(self, node)

    def _classify(self, node: Node) -> None:
        """Marks a node of invariant inputs. Those may be data, so unless they are constants, it must be light work."""
        if node.kind in (INPUT, PLACEHOLDER, SCAN, CHECK) or has_symbols((node.shape, node.attribute)):
            return
        if node.kind == KERNEL and not node.attribute.is_preparation:
            return
        if is_constant := all(source in self.constants for source in node.inputs):
            self.constants[node] = None
        if is_constant or node.kind not in REDUCTIONS:
            self.invariant.add(node)

    def value_of(self, tensor: "Tensor") -> Array | None:
        """The array of a number, a literal or a constant input."""
        node = tensor.node
        if node.kind in (FILL, ARRAY) and not is_symbolic(node.attribute):
            return np.frombuffer(node.attribute, node.dtype).reshape(node.shape if node.kind == ARRAY else ())
        return self.constants.get(node)

    def is_invariant(self, tensor: "Tensor") -> bool:
        return tensor.node in self.invariant

    def add(self, name: str, dtype: DType, *arguments: int) -> "Tensor":
        inputs = [Tensor(self, self.nodes[number]) for number in arguments]
        for kind in (dtype, *(tensor.dtype for tensor in inputs)):
            check_dtype(kind)
        if name in INEXACT and dtype != np.float32:
            raise Untraceable
        shape = broadcast_shape(tensor.shape for tensor in inputs)
        if name in _FOLDED and all(x.node.kind == FILL and not is_symbolic(x.node.attribute) for x in inputs):
            numbers: Any = [self.value_of(tensor) for tensor in inputs]
            return self.tensor(
                getattr(np, name)(*numbers) if name != "cast" else numbers[0].astype(dtype)
            ).broadcast_to(shape)
        return self.node(name, [tensor.broadcast_to(shape) for tensor in inputs], None, shape, dtype)

    def step_of(self, value: Any, dtype: DType) -> int:
        return self.tensor(value, dtype).node.number

    def tensor(self, value: Any, dtype: Any = None) -> "Tensor":
        """Converts a Tensor, a size, a number or an array, which may hold symbolic sizes as objects."""
        if isinstance(value, Tensor):
            return value if dtype is None else value.astype(dtype, copy=False)
        if is_symbolic(value):
            return self.node(FILL, (), value, (), np.dtype(np.int64)).astype(np.int64 if dtype is None else dtype)
        if getattr(value, "dtype", None) == np.dtype(object):
            parts = [(((i, 1, 1),), self.tensor(size, dtype).reshape(1)) for i, size in enumerate(value.flat)]
            return self.assemble((value.size,), parts).reshape(value.shape)
        try:
            array = np.array(value, dtype)
        except OverflowError:  # NumPy compares an array with an integer that its dtype cannot hold
            raise Untraceable from None
        check_dtype(array.dtype)
        return self.node(FILL if array.size == 1 else ARRAY, (), array.tobytes(), array.shape, array.dtype)

    def assemble(self, shape: Sizes, parts: Sequence[tuple[Index, "Tensor"]], disjoint: bool = True) -> "Tensor":
        """A tensor that holds each part at its index. Where they overlap, the later part wins."""
        indices, tensors = zip(*parts, strict=True)
        check_dtype(tensors[0].dtype)
        if tensors[-1].shape == shape and all(step == 1 for _, _, step in indices[-1]):
            return tensors[-1].copy()  # type: ignore[no-any-return]
        return self.node(ASSEMBLE, tensors, (indices, disjoint), shape, tensors[0].dtype)

    def download(self, array: Array) -> Array:
        raise Untraceable

    hand_out = download


class _Namespace:
    """NumPy, except that new arrays are Tensors."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def full(self, shape: Any, value: Any, dtype: Any = None) -> "Tensor":
        return self._trace.tensor(value, dtype).broadcast_to(_as_shape([shape])).copy()

    def zeros(self, shape: Any, dtype: Any = float) -> "Tensor":
        return self.full(shape, 0, dtype)

    def ones(self, shape: Any, dtype: Any = float) -> "Tensor":
        return self.full(shape, 1, dtype)

    empty = zeros

    def arange(self, count: int, dtype: Any = np.int64) -> Any:
        if not is_symbolic(count):
            return np.arange(count, dtype=dtype)
        return _implementation(np.arange)(self._trace, count).astype(dtype)

    def __getattr__(self, name: str) -> Any:
        return getattr(np, name)


def _as_shape(arguments: Sequence[Any]) -> Sizes:
    """Accepts `(2, 3)` or `((2, 3),)`, as NumPy's methods do."""
    sizes = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], Iterable) else arguments
    return tuple(size if isinstance(size, int) else int(size) for size in sizes)


def _is_transposed(node: Node) -> bool:
    return (node.inputs[0] if node.kind == "reshape" else node).kind == "transpose"


def broadcast_shape(shapes: Iterable[Sizes]) -> Sizes:
    result: Sizes = ()
    for shape in shapes:
        a, b = ((1,) * (max(len(result), len(shape)) - len(sizes)) + sizes for sizes in (result, shape))
        result = tuple(y if x == 1 else x for x, y in zip(a, b, strict=True))
    return result


def span_of(cut: slice, size: int) -> tuple[int, int, int]:
    """Returns the start, count and step of a slice. Unlike `slice.indices`, it keeps sizes symbolic."""
    step = 1 if cut.step is None else cut.step
    if step < 0:
        cells = range(size)[cut]
        return cells.start, len(cells), step
    start, stop = (
        default if at is None else max(at + size, 0) if at < 0 else min(at, size)
        for at, default in ((cut.start, 0), (cut.stop, size))
    )
    return start, max(0, (stop - start + step - 1) // step), step


class Tensor(Term):
    """Stands in for an array. Assigning to it, as in `y += b`, gives it a new node, and its other views go stale."""

    tracer: Trace
    takes_sizes = True
    flags = SimpleNamespace(c_contiguous=True)  # the scheduler chooses the real layout

    def __init__(self, trace: Trace, node: Node, writes: list[int] | None = None) -> None:
        self.tracer, self._node, self.dtype, self.shape = trace, node, node.dtype, node.shape
        self._writes = writes or [0]  # counts the assignments to it and to its views
        self._seen = self._writes[0]

    @property
    def node(self) -> Node:
        if self._seen != self._writes[0]:
            raise Untraceable
        return self._node

    @property
    def step(self) -> int:  # type: ignore[override]
        return self.node.number

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, *arguments: Any, **options: Any) -> Array:
        raise Untraceable

    def _assign(self, value: "Tensor") -> "Tensor":
        self._node = value.astype(self.dtype).broadcast_to(self.shape).node
        self._seen = self._writes[0] = self._writes[0] + 1
        return self

    def _view(self, kind: str, attribute: Any, shape: Sizes) -> "Tensor":
        if self.node.kind == FILL:
            view = self.tracer.node(FILL, (), self.node.attribute, shape, self.dtype)
        else:
            view = self.tracer.node(kind, (self,), attribute, shape, self.dtype)
        return Tensor(self.tracer, view.node, self._writes)

    def viewed_as(self, view: Node) -> "Tensor":
        """Applies a view of another tensor of this shape."""
        return self._view(view.kind, view.attribute, view.shape)

    def reshape(self, *shape: Any) -> "Tensor":
        sizes = _as_shape(shape)
        if -1 in sizes:
            sizes = tuple(self.size // -math.prod(sizes) if size == -1 else size for size in sizes)
        if math.prod(sizes) != self.size:
            raise Untraceable
        if self.node.kind == "reshape":
            return Tensor(self.tracer, self.node.inputs[0], self._writes).reshape(sizes)
        return self if sizes == self.shape else self._view("reshape", sizes, sizes)

    def transpose(self, *axes: Any) -> "Tensor":
        order = tuple(axis % self.ndim for axis in _as_shape(axes) or reversed(range(self.ndim)))
        if order == tuple(range(self.ndim)):
            return self
        if self.node.kind == "transpose":
            earlier = Tensor(self.tracer, self.node.inputs[0], self._writes)
            return earlier.transpose([self.node.attribute[axis] for axis in order])
        return self._view("transpose", order, tuple(self.shape[axis] for axis in order))

    T = property(transpose)

    def swapaxes(self, first: int, second: int) -> "Tensor":
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.transpose(order)

    def squeeze(self, axis: Any) -> "Tensor":
        axes = normalize_axis_tuple(axis, self.ndim)
        return self.reshape([size for at, size in enumerate(self.shape) if at not in axes])

    def broadcast_to(self, shape: Sizes) -> "Tensor":
        if len(shape) < self.ndim or any(a != 1 and a != b for a, b in zip(self.shape[::-1], shape[::-1])):  # noqa: B905
            raise Untraceable
        if self.size == math.prod(shape):
            return self.reshape(shape)
        is_permuted = self.node in self.tracer.constants and _is_transposed(self.node)
        return (self.contiguous(self.ndim) if is_permuted else self)._view("broadcast", shape, shape)

    def windows(self, axes: Sequence[tuple[int, int, int]]) -> "Tensor":
        """A view whose axes may overlap. Each is given as an axis of this tensor, a count and a step along it."""
        return self._view("windows", tuple(axes), tuple(count for _, count, _ in axes))

    def contiguous(self, axes: int) -> "Tensor":
        """The same values, where the last `axes` axes are contiguous in memory, as a kernel may need."""
        source = self.node.inputs[0] if self.node.kind == "reshape" else self.node
        if source.kind == INPUT:  # it already is, and a node of its own would be copied ahead as if it were a weight
            return self
        return self.tracer.node("contiguous", (self,), axes, self.shape, self.dtype)

    def copy(self, order: str = "C") -> "Tensor":
        return Tensor(self.tracer, self.node)

    def astype(self, dtype: Any, order: str = "C", copy: bool = True) -> "Tensor":  # type: ignore[override]
        converted = cast(Tensor, super().astype(dtype))
        return converted.copy() if copy else converted

    def repeat(self, repeats: int, axis: int) -> "Tensor":
        axis = normalize_axis_index(axis, self.ndim)
        outer, size, inner = self.shape[:axis], self.shape[axis], self.shape[axis + 1 :]
        copies = self.reshape(*outer, size, 1, *inner).broadcast_to((*outer, size, repeats, *inner))
        return copies.reshape(*outer, size * repeats, *inner).copy()

    def take(self, indices: Any, axis: int) -> "Tensor":
        return cast(Tensor, _implementation(np.take)(self, indices, axis))

    def _by_axis(self, key: Any) -> list[Any]:
        """Returns an index with its ellipsis spelled out."""
        items = list(key) if isinstance(key, tuple) else [key]
        rest = next((at for at, item in enumerate(items) if item is ...), len(items))
        items[rest : rest + 1] = [slice(None)] * (self.ndim - sum(x is not None and x is not ... for x in items))
        return items

    def _parsed(self, key: Any) -> tuple[Index, Sizes]:
        """Returns the cells that a basic index picks, and the shape in which it gives them."""
        items = self._by_axis(key)
        if not all(item is None or isinstance(item, int | np.integer | slice) for item in items):
            raise Untraceable
        index, shape, sizes = [], [], iter(self.shape)
        for item in items:
            if item is None:
                shape.append(1)
            elif isinstance(item, slice):
                index.append(span_of(item, next(sizes)))
                shape.append(index[-1][1])
            else:
                size = next(sizes)
                if not -size <= item < size:
                    raise Untraceable
                index.append((item + size * (item < 0), 1, 1))
        return tuple(index), tuple(shape)

    def __getitem__(self, key: Any) -> "Tensor":
        index, shape = self._parsed(key)
        if all(cells == (0, size, 1) for cells, size in zip(index, self.shape, strict=True)):
            return self.reshape(shape)
        return self._view("slice", index, tuple(count for _, count, _ in index)).reshape(shape)

    def __setitem__(self, key: Any, value: Any) -> None:
        (index, shape), whole = self._parsed(key), tuple((0, size, 1) for size in self.shape)
        part = self.tracer.tensor(value, self.dtype).broadcast_to(shape).reshape([count for _, count, _ in index])
        self._assign(self.tracer.assemble(self.shape, [(whole, self), (index, part)], disjoint=False))

    def _reduced(self, kind: str, axis: Any, keepdims: bool) -> "Tensor":
        check_dtype(self.dtype)
        axes = normalize_axis_tuple(range(self.ndim) if axis is None else axis, self.ndim)
        shape = tuple(1 if at in axes else size for at, size in enumerate(self.shape))
        result = self.copy() if shape == self.shape else self.tracer.node(kind, (self,), axes, shape, self.dtype)
        return result if keepdims else result.squeeze(axes)

    def sum(self, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> "Tensor":
        dtype = np.zeros(0, self.dtype).sum(dtype=dtype).dtype
        return self.astype(dtype)._reduced("sum", axis, keepdims)

    def max(self, axis: Any = None, keepdims: bool = False) -> "Tensor":
        return self._reduced("max", axis, keepdims)

    def min(self, axis: Any = None, keepdims: bool = False) -> "Tensor":
        return self._reduced("min", axis, keepdims)

    def argmax(self, axis: int, keepdims: bool = False) -> "Tensor":
        """The first largest element, or the first NaN, as in NumPy."""
        size, after = self.shape[axis], self.ndim - 1 - axis % self.ndim
        numbers = self.tracer.xp.arange(size, np.int32 if size < 1 << 31 else np.int64).reshape(-1, *[1] * after)
        first: Any = np.where((self == self.max(axis, True)) | (self != self), numbers, np.iinfo(numbers.dtype).max)
        return cast(Tensor, first.min(axis, keepdims).astype(np.int64))

    def any(self, axis: Any = None) -> "Tensor":
        return self.astype(bool).max(axis)

    def decline_where(self) -> None:
        """Has the plain operators run instead of the launch if any element is true."""
        self.tracer.checks.append(self.tracer.add(CHECK, self.dtype, self.step).node)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> "Tensor":
        (target,) = options.pop("out", (None,))
        if not isinstance(target, Tensor | None):
            raise Untraceable("it writes to a NumPy array")
        result = self._applied(ufunc, method, inputs, options)
        return result if target is None else target._assign(result)

    def _applied(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Any) -> "Tensor":
        is_narrow = self.itemsize < 4  # a size might not fit, so it is specialised, and NumPy's rules for an int apply
        inputs = tuple(
            x if not is_symbolic(x) else int(x) if is_narrow else self.tracer.tensor(x, self.dtype) for x in inputs
        )
        if ufunc in _ON_BOOLS and all(getattr(x, "dtype", type(x)) == np.dtype(bool) for x in inputs):
            ufunc = _ON_BOOLS[ufunc]
        if ufunc.__name__ not in self.tracer.primitives and method == "__call__" and not options:
            return cast(Tensor, _implementation(ufunc)(*inputs))
        return cast(Tensor, super().__array_ufunc__(ufunc, method, *inputs, **options))

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        if function is np.where:
            return super().__array_function__(function, types, inputs, options)
        return _implementation(function)(*inputs, **options)
