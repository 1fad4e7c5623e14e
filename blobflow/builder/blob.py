"""`bf.Blob`: a symbolic value in a Net."""

import builtins
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol, Self

from blobflow.proto.errors import Unsupported
from blobflow.runtime.ir.spec import DType, Spec


class BlobOwner(Protocol):
    """What a Blob needs of its Net."""

    @property
    def name(self) -> str: ...

    @property
    def device(self) -> str | None: ...

    def add(self, type: str, /, *inputs: Any, **arguments: Any) -> Any: ...

    def on_device(self, value: str, device: object) -> "Blob": ...


class Blob(str):
    """A symbolic value in a Net, as `net.input` and the net's operators return it.

    A Blob is a `str` that equals its name, so `ws.feed(x, array)`, `ws.fetch(y)` and `batch[y]` work. Its methods and
    the operators `+`, `-`, `*` and `/` add operators to the net.

    Attributes
    ----------
    net : Net
        The net that the blob belongs to.
    spec : Spec
        The inferred dtype, shape and device of the blob's latest value.

    Examples
    --------
    >>> net = bf.Net()
    >>> x = net.input("x", (8, 3))
    >>> y = x * 2 + 1
    >>> print(x == "x", y.dtype, y.spec.shape)
    True float32 (8, 3)
    """

    net: BlobOwner
    spec: Spec
    host_only = False  # stays on the host even if the user overrides the net's device

    __array_ufunc__ = None  # makes NumPy defer `array * blob` to __rmul__

    def __new__(cls, name: str, net: BlobOwner, spec: Spec) -> Self:
        blob = super().__new__(cls, name)
        blob.net, blob.spec = net, spec
        return blob

    @builtins.property
    def name(self) -> str:
        return str.__str__(self)

    @builtins.property
    def dtype(self) -> DType | None:
        """The type of the elements, or None if it is known only at run time."""
        dtype: DType | None = self.spec.dtype
        return dtype

    @builtins.property
    def layout(self) -> str:
        """A letter for each dimension of one sample, such as "HWC". It is empty if the layout is unknown."""
        return self.spec.layout

    @builtins.property
    def device(self) -> str:
        return self.spec.device

    def shape(self, dtype: Any = None, *, axes: int | Sequence[int] | None = None, name: str | None = None) -> "Blob":
        """Returns a host blob with the run-time shape, which has a row for each sample if the batch is ragged.

        `spec.shape` is the shape as far as it is known while the net is built.

        Parameters
        ----------
        dtype : dtype, optional
            The type of the result.
        axes : int or sequence of int, optional
            The dimensions to give, by default all.
        name : str, optional
            The name of the result.
        """
        return self._apply("Shape", self, dtype=dtype, axes=axes, name=name)

    def source_info(self, *, name: str | None = None) -> "Blob":
        """Returns a host blob, called `name` if given, with the source of each record that this blob comes from."""
        return self._apply("SourceInfo", self, name=name)

    def property(self, key: str, *, name: str | None = None) -> "Blob":
        """Returns a host blob with one property of each record that this blob comes from.

        Parameters
        ----------
        key : {"source_info", "index", "valid", "layout"}
            The property.
        name : str, optional
            The name of the result.
        """
        return self._apply("GetProperty", self, key=key, name=name)

    def cpu(self) -> "Blob":
        """Returns this value on the host. It adds a copy operator only if the net has no copy there yet."""
        return self.net.on_device(self, "cpu")

    def gpu(self, index: int | None = None) -> "Blob":
        """Returns this value on GPU `index`: by default the GPU where it is, else the net's, else the first."""
        devices = [self.device, self.net.device or "cpu", "gpu"] if index is None else [f"gpu:{index}"]
        return self.net.on_device(self, next(device for device in devices if device != "cpu"))

    def _apply(self, type: str, *inputs: Any, **arguments: Any) -> "Blob":
        result: Blob = self.net.add(type, *inputs, **arguments)
        return result

    def __add__(self, other: Any) -> Any:
        return self.name + other if type(other) is str else self._apply("Add", self, other)

    def __radd__(self, other: Any) -> Any:
        return other + self.name if type(other) is str else self._apply("Add", other, self)

    def __sub__(self, other: Any) -> "Blob":
        return self._apply("Sub", self, other)

    def __rsub__(self, other: Any) -> "Blob":
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> "Blob":
        return self._apply("Mul", self, other)

    def __rmul__(self, other: Any) -> "Blob":
        return self._apply("Mul", other, self)

    def __truediv__(self, other: Any) -> "Blob":
        return self._apply("Div", self, other)

    def __rtruediv__(self, other: Any) -> "Blob":
        return self._apply("Div", other, self)

    def __neg__(self) -> "Blob":
        return self._apply("Negative", self)

    # The methods of `str` would index and iterate the letters of the blob's name.
    def __getitem__(self, key: Any) -> NoReturn:
        raise Unsupported(f'"{self}" cannot be indexed', "use Slice or Gather, or shape(axes=...) for a dimension")

    def __iter__(self) -> NoReturn:
        raise Unsupported(f'"{self}" is one value, and cannot be unpacked', "ask its operator for more with outputs=")

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.name,)  # pickled as a plain string, so that a saved result does not include the net

    def __repr__(self) -> str:
        return f'<Blob "{self}": {self.spec} on {self.device}>'
