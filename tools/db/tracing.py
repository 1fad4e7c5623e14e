"""What a net did to the pixels in one of its outputs, as far as its operators tell."""

from dataclasses import dataclass, field

import numpy as np

from blobflow.operators.images.cropping import CropMirrorNormalize
from blobflow.operators.images.decoding import DecodeImage
from blobflow.operators.images.image_input import ImageInput
from blobflow.operators.math.unary import Scale
from blobflow.runtime.ir.values import Array
from blobflow.workspace.pipeline import Pipeline

# These move or convert values, and change none.
_NEUTRAL = {"Cast", "Copy", "CopyCPUToGPU", "CopyGPUToCPU", "StopGradient", "NHWC2NCHW", "NCHW2NHWC", "Alias"}
_NEUTRAL |= {"Flip", "Resize", "RandomResizedCrop"}


@dataclass
class Origin:
    """How to undo a net's normalisation: if `known`, `value * factor + offset` is a pixel from 0 to 255.

    `factor` and `offset` have one number, or one for each channel.
    """

    factor: Array = field(default_factory=lambda: np.ones(1))
    offset: Array = field(default_factory=lambda: np.zeros(1))
    known: bool = True
    color: str | None = None

    def undo(self, factor: object, offset: object) -> None:
        self.factor, self.offset = self.factor * factor, self.offset * factor + offset


def origin_of(pipeline: Pipeline, name: str) -> Origin:
    graph, origin = pipeline.graph, Origin()
    makers = {value: node for node in graph.nodes for value in node.outputs}
    value = graph.value_of(name)
    while node := makers.get(value):
        op = node.op
        if isinstance(op, DecodeImage):
            origin.color = op.color
            return origin
        if isinstance(op, ImageInput):
            origin.undo(np.array(op.std_per_channel or [op.std]), np.array(op.mean_per_channel or [op.mean]))
            origin.color = "bgr"
            return origin
        if node in pipeline.takers or not node.inputs:
            break
        if isinstance(op, CropMirrorNormalize) and op.scale and not op.pad_output:
            factor = np.atleast_1d(op.std) / op.scale
            origin.undo(factor, np.atleast_1d(op.mean) - op.shift * factor)
        elif isinstance(op, Scale) and op.scale:
            origin.undo(1 / op.scale, 0)
        elif node.type not in _NEUTRAL:
            origin.known = False  # but the order of the channels may still be found
        value = node.inputs[0]
    spec = pipeline.executor.analysis.specs[value]
    origin.known &= spec is not None and spec.dtype == np.uint8
    return origin
