"""Caffe2's ImageInput: a read, and one per-sample operator that its reader's workers run."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from blobflow.operators.base import Caffe2Operator
from blobflow.operators.data.reading import MAX_BATCH_SIZE, TakesFields
from blobflow.operators.images.caffe2_records import (
    LabelType,
    PixelArguments,
    boxes_of,
    labels_of,
    pixels_of,
    rank_of,
    rows_of,
)
from blobflow.proto import CaffeDatum
from blobflow.proto.errors import DataError, NetError, counted
from blobflow.proto.tensors import STRING, dtype_name
from blobflow.readers.database import Dataset
from blobflow.readers.formats.caffe2.open_fields import OpenField
from blobflow.readers.formats.parsing.base import Fields
from blobflow.readers.transforms.transform import Transform
from blobflow.runtime.devices import CPU
from blobflow.runtime.ir.dims import Dim
from blobflow.runtime.ir.spec import Kind, Spec
from blobflow.runtime.ir.values import Checked, Handle
from blobflow.runtime.op.arguments import arg
from blobflow.runtime.op.base import FLOAT32, FLOATS, INT32, UINT8, Port
from blobflow.runtime.op.context import Context
from blobflow.runtime.op.registry import register
from blobflow.runtime.transforms.per_sample import PerSample
from blobflow.runtime.transforms.reading import Pushdown, SampleCall
from blobflow.runtime.transforms.sample_context import SampleContext

# Prefetched batches serve only the Transform object that made them, so each source keeps its own across rebuilt nets.
_transforms: WeakKeyDictionary[Handle, tuple[object, Transform]] = WeakKeyDictionary()


@register
class ImageInput(Caffe2Operator, TakesFields, PixelArguments):
    """The next images of a database as float32 NHWC in BGR order, and their labels. On a file it wraps around."""

    inputs = (Port("reader", kinds=(Kind.DB,)),)
    outputs = (Port("data"), Port("label"), Port("more", optional=True, variadic=True))  # type: ignore[assignment]
    wraps = True
    ignored = ("decode_threads", "max_decode_error_ratio")
    unsupported = ("db", "db_type")

    batch_size: int = arg(ge=1, le=MAX_BATCH_SIZE, doc="Records in a batch.")
    label_type: int = arg(
        default=0, ge=0, le=5, doc="Single, sparse, dense, weighted sparse, weighted single, embedding."
    )
    num_labels: int = arg(default=0, ge=0, le=1 << 24, doc="The width of a label that is not single.")
    output_sizes: tuple[int, ...] = arg(default=(), ge=1, doc="The width of each further output. By default, 1.")
    bounding_ymin: int = arg(default=-1, doc="Of a box that is cut out first, from the images that it fits.")
    bounding_xmin: int = arg(default=-1, doc="Of that box.")
    bounding_height: int = arg(default=-1, doc="Of that box.")
    bounding_width: int = arg(default=-1, doc="Of that box.")
    no_prefetch: bool = arg(default=False, doc="Read in the calling thread, and not ahead.")

    def check(self) -> None:
        if len(self.random_scale) != 2 or self.random_scale[0] > self.random_scale[1]:
            raise NetError(f"random_scale must be [low, high], not {list(self.random_scale)}")
        sizes = [size for size in (self.scale, self.minsize, self.random_scale[0]) if size > 0]
        if not sizes or min(self.scale, self.minsize) > 0:
            raise NetError("it needs exactly one of scale and minsize")
        if min(sizes) < self.crop:
            raise NetError(f"the images are scaled to {min(sizes)}, which is less than the crop of {self.crop}")
        if {len(self.mean_per_channel), len(self.std_per_channel)} - {0, 1, 3}:
            raise NetError("mean_per_channel and std_per_channel take one value, or three")
        if not all(self.std_per_channel or [self.std]):
            raise NetError("std must not be 0")
        if not (LabelType(self.label_type).is_single or self.num_labels):
            raise NetError(f"label_type {self.label_type} needs num_labels")
        if len(self.output_sizes) not in (0, len(self.site.outputs) - 2):
            raise NetError("output_sizes needs a size for each output after the label")
        if self.use_caffe_datum and (len(self.site.outputs) > 2 or not LabelType(self.label_type).is_single):
            raise NetError("a Datum has only an image and a single label")
        if self.dtype not in FLOATS[::2]:
            raise NetError(f"output_type must be float or float16, not {dtype_name(self.dtype)}")

    @property
    def extras(self) -> dict[int, int]:
        """The field of each further output, and its width."""
        first = 2 + LabelType(self.label_type).is_weighted
        return dict(enumerate(self.output_sizes or [1] * (len(self.site.outputs) - 2), first))

    @property
    def box_field(self) -> int:
        return 2 + LabelType(self.label_type).is_weighted + len(self.extras)

    def batch(self, source: Spec) -> Dim:
        return self.batch_size if isinstance(source.source, Dataset) else "N"

    def _open_fields(self) -> Fields:
        """The loose fields that Caffe2 accepts: a tensor may lack dims, and a record may end in a bounding box."""
        box = OpenField("box", INT32[0], (None,), optional=True)
        return *(OpenField(f"tensor {i}", None, (None,)) for i in range(self.box_field)), box

    def _fields(self, source: Spec) -> Fields | None:
        """The first record's fields with their sizes left open, or None for an undeclared queue."""
        fields, data = self._declared() or source.fields, source.source
        if isinstance(data, Dataset):
            is_open = not fields and not data.format.has_schema
            fields = data.fields(self._open_fields() if is_open else fields)
            if (data.format.message is CaffeDatum) != self.use_caffe_datum:
                hint = "leave use_caffe_datum out" if self.use_caffe_datum else "set use_caffe_datum to 1"
                raise DataError(f"{data.head().source(0)}: the record is {'not ' * self.use_caffe_datum}a Datum", hint)
        if fields is None:
            return None
        self._check_fields([(field.dtype, len(field.dims)) for field in fields])
        return tuple(replace(field, dims=(None,) * len(field.dims), lod_level=0) for field in fields)

    def _check_fields(self, fields: Sequence[tuple[Any, int]]) -> None:
        if len(fields) - self.box_field not in (0, 1) and not (self.use_caffe_datum and len(fields) > 1):
            found = counted(len(fields), "tensor")
            raise DataError(f"the records have {found}, but it takes {self.box_field}, or one more for a box")
        (image, rank), (label, _) = fields[:2]
        if image != STRING and (image not in UINT8 or rank not in (2, 3)):
            raise DataError(
                f"an image must be a string, or bytes of rank 2 or 3, not {dtype_name(image)} of rank {rank}"
            )
        if label not in INT32 + FLOAT32:
            raise DataError(f"a label must be int32 or float32, not {dtype_name(label)}")
        if self.label_type == LabelType.WEIGHTED_SPARSE and (weight := fields[2][0]) not in INT32 + FLOAT32:
            raise DataError(f"a label's weights must be int32 or float32, not {dtype_name(weight)}")

    def var_type(self, source: Spec) -> list[Spec]:
        fields = self._fields(source)
        label = 2 if self.label_type == LabelType.WEIGHTED_SPARSE else 1  # the result holds the weights
        dtypes = [fields[i].dtype if fields else None for i in (label, *self.extras)]
        return [Spec(dtype=dtype) for dtype in (self.dtype, *dtypes)]

    def infer(self, source: Spec) -> list[Spec]:
        rows, side = self.batch(source), (self.crop, self.crop)
        data = Spec((rows, self.channels, *side), layout="CHW")
        data = data if self.use_gpu_transform else Spec((rows, *side, self.channels), layout="HWC")
        label = Spec((rows,) if LabelType(self.label_type).is_single else (rows, self.num_labels))
        return [data, label, *(Spec((rows, size)) for size in self.extras.values())]

    def take(self, context: Context, source: Checked, transform: Transform | None) -> tuple[Sequence[Checked], None]:
        fields, device = self._fields(source.spec), self.site.device
        own = self._transform_for(source, fields) if fields else None
        declared, target = fields or self._open_fields(), device if own else CPU
        batch = source.take(self.batch_size, True, not self.no_prefetch, declared, target, own, context.undo)
        if batch.transformed is not None:
            return self._delivered(context, replace(batch, fields=batch.transformed, transformed=None), None)[0], None
        context.taken[self.site.key] = batch.rows
        self._check_fields([(column.dtype, rank_of(column)) for column in batch.fields])
        with device.computing():
            return self._preprocess().run(context, *batch.fields), None

    def _preprocess(self) -> "_Preprocess":
        return _Preprocess(site=replace(self.site, rows_from=self.site.key, specs=()), reading=self)

    def _transform_for(self, source: Handle, fields: Fields) -> Transform:
        site = self.site
        key = repr(self), site.outputs, site.seed, site.device, fields
        known = _transforms.get(source)
        if known is None or known[0] != key:
            inputs, outputs = tuple(range(len(fields))), tuple(range(len(fields), len(fields) + len(site.outputs)))
            pushdown = Pushdown(
                calls=[SampleCall(self._preprocess(), inputs, (CPU,) * len(inputs), outputs)],
                call_outputs=dict.fromkeys(outputs, site.device),
                call_bytes=4 * self.channels * self.crop**2,
                field_values=dict(enumerate(inputs)),
                field_types={i: (field.dtype, len(field.dims)) for i, field in enumerate(fields)},
                consumed=frozenset(inputs),
            )
            known = _transforms[source] = key, self.make_transform(pushdown, [])
        return known[1]


class _Preprocess(PerSample):
    """Decodes, crops and normalises the images, and builds the labels, as the ImageInput `reading` asks."""

    pure = False
    slow = True
    reading: ImageInput

    def apply(self, context: SampleContext, image: Checked, *more: Checked) -> tuple[Checked, ...]:
        op, fields = self.reading, (image, *more)
        results = [labels_of(LabelType(op.label_type), op.num_labels, *more[:2])]
        results += [rows_of(fields[i], size, f"tensor {i}") for i, size in op.extras.items()]
        box = op.bounding_ymin, op.bounding_xmin, op.bounding_height, op.bounding_width
        has_boxes = len(fields) > op.box_field and not op.use_caffe_datum
        boxes = boxes_of(fields[-1], box) if has_boxes else np.array([box])
        return pixels_of(op, context, self.salt(), image, boxes), *(context.on(op.site.device, r) for r in results)
