"""The base classes of image operators, and helpers for layouts and for arguments that may differ by sample."""

import zlib
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np

from blobflow.operators.images.views import Views
from blobflow.proto.errors import NetError, ShapeError, counted
from blobflow.runtime.ir.dims import Dim, conflict, product, show
from blobflow.runtime.ir.spec import Spec
from blobflow.runtime.ir.values import Array, Checked
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import BOOL, FLOAT32, NUMBERS, UINT8, Port
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.sample_context import SampleContext

Numbers: TypeAlias = int | float | tuple[int, ...] | tuple[float, ...]

LAYOUTS = ("HWC", "CHW", "HW")
MAX_SIDE = 1 << 15
FLOAT64 = (np.dtype(np.float64),)
PIXELS = Port("images", UINT8 + FLOAT32, ragged=True)
ANY_PIXELS = Port("images", NUMBERS + BOOL, ragged=True)
LIKE = Port("like", optional=True, anywhere=True, ragged=True)
# How an operator moved each image: the 3x3 matrix from the input's points (x, y, 1) to the result's, and then the
# result's height and width.
GEOMETRY, GEOMETRY_COLUMNS = Port("geometry", FLOAT64, optional=True, host=True), 11


def by_sample(name: str) -> Port:
    """Returns an optional input that overrides the argument of the same name with a value for each sample."""
    return Port(name, NUMBERS + BOOL, optional=True, host=True, by_value=False)


def given(values: Array | None, argument: Any) -> Any:
    """Returns the per-sample values of a `by_sample` input, or the argument if there is no such input."""
    return argument if values is None else values.reshape(-1)


def pair(name: str, numbers: Numbers) -> tuple[Any, Any]:
    """Returns an argument as two numbers. A single number stands for both."""
    items = numbers if isinstance(numbers, tuple) else (numbers,)
    if len(items) not in (1, 2):
        raise NetError(f"{name} takes one number or two, not {len(items)}")
    return items[0], items[-1]


def sides(name: str, numbers: Numbers) -> tuple[int, int]:
    height, width = pair(name, numbers)
    if height % 1 or width % 1:
        raise NetError(f"{name} must be whole pixels, not {numbers}")
    return int(height), int(width)


class Random(PerSample):
    """The base of per-sample operators that draw random numbers from each record's RNG key."""

    pure = False
    seed: int | None = arg(
        default=None, doc="Joins the reader's seed. Operators of one type with the same seed draw the same numbers."
    )

    def salt(self) -> int:
        return super().salt() if self.seed is None else zlib.crc32(f"{type(self).__name__} {self.seed}".encode())


class Drawing(Random):
    """The base of operators that draw for each sample of `like`, or with no input, for each record of the Read."""

    inputs = (LIKE,)
    host_only = takes_deferred = True
    batch_size: int = arg(default=1, ge=0, doc="How many to give with no input and no Read.")

    def rows_alone(self) -> int:
        return self.batch_size

    def is_batch(self, *inputs: Spec) -> bool:
        return all(len(like.shape) > len(like.layout.removeprefix("N")) for like in inputs[:1])

    def infer(self, like: Spec | None = None) -> Spec:
        return Spec((None,) if like is None or like.lod_level else like.shape[: self.is_batch(like)])


class OnImages(PerSample):
    """The base of operators that take a dense or ragged batch of images, or a single image."""

    outputs = (Port("result", like="images"),)
    takes_deferred = True
    input_layout: Literal["", "HWC", "CHW", "HW"] = arg(default="", doc="By default the input's own, or else HWC.")

    def layout_of(self, x: Spec) -> str:
        layout = self.input_layout or x.layout.removeprefix("N") or ("HW" if len(x.shape) - x.ragged == 2 else "HWC")
        if layout not in LAYOUTS:
            raise ShapeError(f"images has the layout {layout}, but must have one of {', '.join(LAYOUTS)}")
        if x.lod_level or len(x.shape) - len(layout) not in ((1,) if x.ragged else (0, 1)):
            raise ShapeError(f"images has the shape {show(x.shape)}, which is neither {layout} nor a batch of {layout}")
        return layout

    def is_batch(self, *inputs: Spec) -> bool:
        return len(inputs[0].shape) > len(self.layout_of(inputs[0]))

    def dims_of(self, x: Spec) -> dict[str, Dim]:
        layout = self.layout_of(x)
        dims = {"C": 1, **dict(zip(layout, x.shape[-len(layout) :], strict=True))}
        return dims | {"H": None, "W": None} if x.ragged else dims

    def shaped(self, x: Spec, *by_sample: Spec, layout: str = "", **changed: Dim) -> Spec:
        """Returns the spec of `x` with some of H, W and C changed, after checking the per-sample inputs' sizes."""
        batch = x.shape[:1] if self.is_batch(x) else ()
        for port, spec in zip(self.inputs[1:], by_sample, strict=False):
            count = product(spec.shape)
            if count != 1 and conflict(count, product(batch)):
                images = counted(product(batch), "image")  # type: ignore[arg-type]
                raise ShapeError(f"{port.name} has {count} values for {images}", "give one for each, or one for all")
        dims, layout = self.dims_of(x) | changed, layout or self.layout_of(x)
        ragged = x.ragged and None in (dims["H"], dims["W"])
        return Spec((*batch, *map(dims.__getitem__, layout)), layout=layout, ragged=ragged)

    def views(self, context: SampleContext, x: Checked) -> Views:
        spec: Any = self.site.specs[0]
        channels = self.dims_of(spec)["C"]
        return Views.of(context, x, self.layout_of(spec), channels if isinstance(channels, int) else 3)


class Moving(OnImages):
    """The base of operators that move pixels. A second output says how, so that MoveBoxes can follow."""

    outputs = (Port("result", like="images"), GEOMETRY)  # type: ignore[assignment]

    def geometry_spec(self, x: Spec) -> Spec:
        return Spec((*x.shape[: self.is_batch(x)], GEOMETRY_COLUMNS))

    def with_geometry(self, result: Checked, geometry: Callable[[], Array]) -> Checked:
        """What `apply` returns. The geometry is computed only if the net asks for it."""
        return (result, geometry()) if len(self.site.outputs) > 1 else result


def geometry_of(scale: Any, shift: Any, extent: Array, flips: Any = False) -> Array:
    """The geometry of scaling, then shifting, and then flipping inside the result. A pair is (vertical, horizontal)."""
    geometry = np.zeros((len(extent), GEOMETRY_COLUMNS))
    geometry[:, [4, 0]] = np.where(flips, np.negative(scale), scale)
    geometry[:, [5, 2]] = np.where(flips, extent - shift, shift)
    geometry[:, 8], geometry[:, 9:] = 1, extent
    return geometry


def check_blendable(x: Spec, interp_type: str) -> None:
    """Raises ShapeError if the interpolation would blend pixels of a dtype that can only be moved."""
    if not interp_type.startswith("nearest") and x.dtype not in PIXELS.dtypes:
        raise ShapeError(
            f"images is {x.dtype}, but interp_type {interp_type} takes uint8 or float32",
            "set interp_type to nearest, which suits masks",
        )


def rounded(numbers: Any, rounding: str = "round") -> Array:
    """Rounds to int64. "round" rounds halves away from zero, "even" to even, and "truncate" drops the fraction."""
    if rounding == "round":
        numbers = numbers + np.copysign(0.5, numbers)
    return np.asarray(np.rint(numbers) if rounding == "even" else numbers).astype(np.int64)
