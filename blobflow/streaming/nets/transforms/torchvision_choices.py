"""Rules for the torchvision transforms that apply other transforms at random."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from blobflow.streaming.nets.transforms.image_writer import ImageWriter, Pixels, Untranslatable
from blobflow.streaming.nets.transforms.rules import numbers_of, require, rule, translate

_MOST_ORDERED = 3  # every order of a RandomOrder's steps is written out


@rule("RandomApply", moves_pixels=True)
def _random_apply(writer: ImageWriter, step: Any) -> None:
    _choose(writer, [list(step.transforms), []], [step.p, 1 - step.p])


@rule("RandomChoice", moves_pixels=True)
def _random_choice(writer: ImageWriter, step: Any) -> None:
    _choose(writer, [[part] for part in step.transforms], step.p or [1] * len(step.transforms))


@rule("RandomOrder", moves_pixels=True)
def _random_order(writer: ImageWriter, step: Any) -> None:
    require(len(step.transforms) <= _MOST_ORDERED)
    orders = list(itertools.permutations(step.transforms))
    _choose(writer, orders, [1] * len(orders))


def _choose(writer: ImageWriter, alternatives: Sequence[Sequence[Any]], weights: Sequence[float]) -> None:
    """Applies one of several lists of steps to each image."""
    weights = numbers_of(weights, len(alternatives))
    require(alternatives and min(weights) >= 0 and sum(weights) > 0)
    chosen = writer.choose(weights)
    try:
        with writer.atomically():
            _write_gated(writer, alternatives, chosen)
    except Untranslatable:
        _write_selected(writer, alternatives, chosen)


def _write_gated(writer: ImageWriter, alternatives: Sequence[Sequence[Any]], chosen: Sequence[str]) -> None:
    """Writes the alternatives in a row, each enabled only for the images that drew it."""
    outer, before, mask_dtype = writer.enabled, _meaning(writer.pixels), writer.annotations.mask_dtype
    for steps, writer.enabled in zip(alternatives, chosen, strict=True):
        for step in steps:
            translate(writer, step)
            require(_meaning(writer.pixels) == before and writer.annotations.mask_dtype == mask_dtype)
    writer.enabled = outer


def _write_selected(writer: ImageWriter, alternatives: Sequence[Sequence[Any]], chosen: Sequence[str]) -> None:
    """Computes every alternative for every image, and picks one. Resizes and crops cannot be disabled for a sample."""
    require(not (writer.enabled or writer.annotations))
    branches = []
    for steps in alternatives:
        branches.append(replace(writer, names={"image": writer.net.unused("alternative")}))
        for step in steps:
            translate(branches[-1], step)
    require(len({_meaning(branch.pixels) for branch in branches}) == 1)
    result = branches[-1].pixels
    for branch, mark in zip(branches[:-1], chosen, strict=False):
        selected = writer.net.unused("selected")
        writer.net.add("SelectSamples", [mark, branch.pixels.blob, result.blob], [selected])
        result = replace(result, blob=selected, has_layout=False)
    writer.pixels = result
    writer.has_fixed_size |= all(branch.has_fixed_size for branch in branches)


def _meaning(pixels: Pixels) -> Pixels:
    """Returns what two blobs must share for one batch to hold images from both."""
    return replace(pixels, blob="", has_layout=True)
