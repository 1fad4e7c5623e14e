"""Rules for timm's own transforms. Its crops share torchvision's rules."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from blobflow.streaming.nets.transforms.image_writer import ImageWriter
from blobflow.streaming.nets.transforms.rules import (
    exact_type,
    filter_of,
    levels_of,
    require,
    require_policy_input,
    rule,
)
from blobflow.streaming.nets.transforms.torchvision_values import convert, erase, pil_to_tensor, to_tensor

_TRANSFORMS, _POLICIES = "timm.data.transforms", "timm.data.auto_augment"


@rule(f"{_TRANSFORMS}.MaybeToTensor")
def _maybe_to_tensor(writer: ImageWriter, step: Any) -> None:
    if writer.pixels.python_type == "pil":
        to_tensor(writer, step)


@rule(f"{_TRANSFORMS}.MaybePILToTensor")
def _maybe_pil_to_tensor(writer: ImageWriter, step: Any) -> None:
    if writer.pixels.python_type == "pil":
        pil_to_tensor(writer, step)


@rule(f"{_TRANSFORMS}.ToTensor")
def _to_unscaled_tensor(writer: ImageWriter, step: Any) -> None:
    pil_to_tensor(writer, step)
    convert(writer, step.dtype, scale=False)


@rule("timm.data.random_erasing.RandomErasing")
def _random_erasing(writer: ImageWriter, step: Any) -> None:
    erase(
        writer,
        step.probability,
        random_area=[float(step.min_area), float(step.max_area)],
        random_aspect_ratio=list(map(math.exp, step.log_aspect_ratio)),
        mode="pixel" if step.per_pixel else "rand" if step.rand_color else "const",
        count=[step.min_count, step.max_count],
    )


def _shared_arguments(writer: ImageWriter, operations: Sequence[Any]) -> dict[str, Any]:
    """Returns the arguments that a policy's operator has once, and timm has in each of its operations."""
    require_policy_input(writer)
    timm, found = sys.modules[_POLICIES], []
    for operation in operations:
        require(exact_type(operation) == f"{_POLICIES}.AugmentOp" and operation.name in timm.NAME_TO_OP)
        functions = timm.NAME_TO_OP[operation.name], timm.LEVEL_TO_ARG[operation.name]
        require((operation.aug_fn, operation.level_fn) == functions)
        require(all(function is None or function.__module__ == _POLICIES for function in functions))
        require(operation.kwargs.keys() == {"fillcolor", "resample"})
        fill = levels_of(operation.kwargs["fillcolor"], writer.pixels.channels)
        require(len(fill) == writer.pixels.channels)  # to Pillow, one number is a packed colour
        found.append(
            {
                "interp_type": filter_of(operation.kwargs["resample"]),
                "fill_values": fill,
                "magnitude_std": float(operation.magnitude_std),
                "magnitude_max": operation.magnitude_max or None,
                "translate_const": operation.hparams.get("translate_const"),
                "translate_pct": operation.hparams.get("translate_pct"),
            }
        )
    require(found and all(arguments == found[0] for arguments in found))
    return {"style": "timm", **found[0]}


@rule(f"{_POLICIES}.RandAugment", moves_pixels=True)
def _rand_augment(writer: ImageWriter, step: Any) -> None:
    shared = _shared_arguments(writer, step.ops)
    require(len({(operation.prob, operation.magnitude) for operation in step.ops}) == 1)
    writer.recolor(
        "RandAugment",
        operations=[operation.name for operation in step.ops],
        weights=None if step.choice_weights is None else list(map(float, step.choice_weights)),
        num_ops=step.num_layers,
        magnitude=step.ops[0].magnitude,
        op_probability=float(step.ops[0].prob),
        **shared,
    )


@rule(f"{_POLICIES}.AutoAugment", moves_pixels=True)
def _auto_augment(writer: ImageWriter, step: Any) -> None:
    shared = _shared_arguments(writer, [operation for sub_policy in step.policy for operation in sub_policy])
    policy = [", ".join(f"{op.name} {op.prob} {op.magnitude}" for op in sub_policy) for sub_policy in step.policy]
    writer.recolor("AutoAugment", policy=policy, **shared)
