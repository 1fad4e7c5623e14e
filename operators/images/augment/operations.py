"""The operations that augmentation policies choose from, and what a magnitude means for each, library by library."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from blobflow.operators.images.augment.warping import IDENTITY, affine_matrices
from blobflow.operators.images.edits.jobs import Edit
from blobflow.runtime.ir.values import Array


class Draw(NamedTuple):
    """What was drawn for the images that get one operation. Each array has an entry for each of them."""

    level: Array  # the magnitude, as a share of the scale's usual maximum
    signed: Array  # the level, negated for half of the images
    uniform: Array  # a further number in [0, 1)
    height: Array
    width: Array


# Gives an edit and its parameters. Edit.NEAREST stands for any warp, and Edit.FILTER for a blur of that sigma.
Operation: TypeAlias = Callable[[Draw], tuple[Edit, Any]]


def _warp(entry: int, amounts: Array) -> tuple[Edit, Array]:
    """The warp that differs from the identity in one entry of its matrix."""
    return Edit.NEAREST, IDENTITY + amounts[:, None] * (np.arange(8) == entry)


def _rotation(draw: Draw, degrees: Array) -> tuple[Edit, Array]:
    return Edit.NEAREST, affine_matrices(np.column_stack([draw.width, draw.height]) / 2, -degrees)


def _enhancements(suffix: str, factor: Callable[[Draw], Array]) -> dict[str, Operation]:
    return {
        f"Brightness{suffix}": lambda draw: (Edit.BRIGHTNESS, factor(draw)),
        f"Color{suffix}": lambda draw: (Edit.SATURATION, factor(draw)),
        f"Contrast{suffix}": lambda draw: (Edit.CONTRAST, factor(draw)),
        f"Sharpness{suffix}": lambda draw: (Edit.SHARPEN, factor(draw)),
    }


_FIXED: dict[str, Operation] = {
    "Identity": lambda draw: (Edit.NONE, 0),
    "AutoContrast": lambda draw: (Edit.AUTOCONTRAST, 0),
    "Equalize": lambda draw: (Edit.EQUALIZE, 0),
    "Invert": lambda draw: (Edit.SOLARIZE, 0),
}


def _single(numbers: Array) -> Array:
    """Rounds to float32, in which torchvision holds its magnitudes."""
    return numbers.astype(np.float32).astype(float)


def torchvision_operations(wide: bool) -> dict[str, Operation]:
    """The operations with the ranges of RandAugment and AutoAugment, or the wide ones of TrivialAugment."""
    shear, degrees, factor, bits = (0.99, 135, 0.99, 6) if wide else (0.3, 30, 0.9, 4)

    def shift(draw: Draw, side: Array) -> Array:
        return -np.trunc(_single(draw.signed * (32 if wide else 150 / 331 * side)))

    return {
        "ShearX": lambda draw: _warp(1, _single(shear * draw.signed)),
        "ShearY": lambda draw: _warp(3, _single(shear * draw.signed)),
        "TranslateX": lambda draw: _warp(2, shift(draw, draw.width)),
        "TranslateY": lambda draw: _warp(5, shift(draw, draw.height)),
        "Rotate": lambda draw: _rotation(draw, _single(degrees * draw.signed)),
        "Posterize": lambda draw: (Edit.POSTERIZE, 8 - np.rint(_single(bits * draw.level))),
        "Solarize": lambda draw: (Edit.SOLARIZE, 255 * (1 - draw.level)),
        **_enhancements("", lambda draw: 1 + _single(factor * draw.signed)),
        **_FIXED,
    }


def timm_operations(translate_const: float, translate_pct: float) -> dict[str, Operation]:
    """timm's operations. A level may be above 1."""

    def bits(count: Array) -> tuple[Edit, Array]:
        return Edit.POSTERIZE, count.clip(0, 8)

    return {
        "ShearX": lambda draw: _warp(1, 0.3 * draw.signed),
        "ShearY": lambda draw: _warp(3, 0.3 * draw.signed),
        "TranslateX": lambda draw: _warp(2, translate_const * draw.signed),
        "TranslateY": lambda draw: _warp(5, translate_const * draw.signed),
        "TranslateXRel": lambda draw: _warp(2, translate_pct * draw.signed * draw.width),
        "TranslateYRel": lambda draw: _warp(5, translate_pct * draw.signed * draw.height),
        "Rotate": lambda draw: _rotation(draw, 30 * draw.signed),
        "Posterize": lambda draw: bits(np.floor(4 * draw.level)),
        "PosterizeIncreasing": lambda draw: bits(4 - np.floor(4 * draw.level)),
        "PosterizeOriginal": lambda draw: bits(4 + np.floor(4 * draw.level)),
        "Solarize": lambda draw: (Edit.SOLARIZE, np.floor(256 * draw.level)),
        "SolarizeIncreasing": lambda draw: (Edit.SOLARIZE, 256 - np.floor(256 * draw.level)),
        "SolarizeAdd": lambda draw: (Edit.SOLARIZE_ADD, np.minimum(np.floor(110 * draw.level), 128)),
        "Desaturate": lambda draw: (Edit.SATURATION, 0.5 - 0.5 * np.minimum(draw.level, 1)),
        "GaussianBlur": lambda draw: (Edit.FILTER, 0.1 + 1.9 * np.minimum(draw.level, 1)),
        "GaussianBlurRand": lambda draw: (Edit.FILTER, 0.1 + (2 * np.minimum(draw.level, 1) - 0.1) * draw.uniform),
        **_enhancements("", lambda draw: 0.1 + 1.8 * draw.level),
        **_enhancements("Increasing", lambda draw: np.maximum(1 + 0.9 * draw.signed, 0.1)),
        **_FIXED,
    }


# What RandAugment chooses from by default.
USUAL_OPERATIONS = {
    "torchvision": (
        *("Identity", "AutoContrast", "Equalize", "Posterize", "Solarize", "Brightness", "Color", "Contrast"),
        *("Sharpness", "Rotate", "ShearX", "ShearY", "TranslateX", "TranslateY"),
    ),
    "timm": (
        *("AutoContrast", "Equalize", "Invert", "PosterizeIncreasing", "SolarizeIncreasing", "SolarizeAdd"),
        *("BrightnessIncreasing", "ColorIncreasing", "ContrastIncreasing", "SharpnessIncreasing"),
        *("Rotate", "ShearX", "ShearY", "TranslateXRel", "TranslateYRel"),
    ),
}
