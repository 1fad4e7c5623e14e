"""Walks a transform, writing operators for the steps that have them and a Map for each run of the others."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from blobflow.operators.data.mapping import RecordFunction, describe
from blobflow.proto import OpDef
from blobflow.proto.errors import NetError, Unsupported
from blobflow.runtime.op.arguments import decode_arguments
from blobflow.runtime.op.base import Site
from blobflow.runtime.op.registry import find

# Importing a library's module registers its rules.
from blobflow.streaming.nets.transforms import (  # noqa: F401
    timm_rules,
    torchvision_choices,
    torchvision_geometry,
    torchvision_values,
)
from blobflow.streaming.nets.transforms.image_writer import ImageWriter, Pixels, Untranslatable
from blobflow.streaming.nets.transforms.python_steps import STRUCTURES, PythonStep, PythonSteps, ResultType, name_of
from blobflow.streaming.nets.transforms.rules import is_v2, parts_of, require, rule_for, translate


@dataclass(frozen=True)
class Translated:
    images: list[str]  # the blobs that hold the result
    bfloat16: list[str]  # those of them whose float32 stands for bfloat16
    structure: type | None = None  # list, tuple or dict, if the transform returns several views


def add_transform(writer: ImageWriter, transform: Any) -> Translated:
    """Appends what computes `transform` of the writer's image, under the writer's names."""
    pending: list[PythonStep] = []  # the steps since the last that had operators
    last_map = None
    for step, is_in_v2 in _steps_of(transform, False):
        try:
            with writer.atomically():
                require(rule_for(step) and (pending or writer.pixels.channels in (1, 3)))
                new_map = _return_from_python(writer, pending) if pending else None
                _write_operators(writer, step)
        except Untranslatable:
            pending.append(_python_step(writer, step, is_in_v2))
            continue
        pending, last_map = [], new_map or last_map
        if last_map and writer.has_fixed_size:
            _allow_any_size(writer, last_map)
            last_map = None
    if pending:
        return _end_in_python(writer, pending)
    writer.compute()
    writer.finish()
    name = writer.names["image"]
    return Translated([name], [name] if writer.pixels.dtype == "bfloat16" else [])


def _steps_of(transform: Any, is_in_v2: bool) -> Iterator[tuple[Any, bool]]:
    """Flattens compositions. With each step comes whether the composition that calls it is of v2."""
    if not callable(transform):
        raise NetError(f"transform= must be a function of an image, such as a Compose, not {transform!r:.80}")
    parts = parts_of(transform)
    if parts is None:
        yield transform, is_in_v2
    for part in parts or ():
        yield from _steps_of(part, is_v2(transform))


def _write_operators(writer: ImageWriter, step: Any) -> None:
    """Translates a step. An argument that its operator refuses, such as an area above 1, leaves it to Python."""
    operators = writer.net.net.op
    first = len(operators)
    try:
        translate(writer, step)
        for op in operators[first:]:
            operator = find(op.type)
            operator(site=Site(inputs=tuple(op.input), outputs=tuple(op.output)), **decode_arguments(operator, op.arg))
    except NetError:
        raise Untranslatable from None


def _python_step(writer: ImageWriter, step: Any, is_in_v2: bool) -> PythonStep:
    known = rule_for(step)
    takes_target = bool(writer.annotations) and (is_v2(step) or is_in_v2 and not known)
    if writer.annotations and not takes_target and (not known or known.moves_pixels):
        raise Unsupported(
            f"{name_of(step)} runs as Python on the image alone, so the mask and boxes cannot follow it",
            "use torchvision.transforms.v2, whose steps are given them too, or change the record in map=",
        )
    return PythonStep(step, takes_target)


def _try_steps(
    writer: ImageWriter, steps: Sequence[PythonStep], is_last: bool
) -> tuple[PythonSteps, list[Mapping[str, Any]], list[ResultType]]:
    """Returns the steps as a function of the writer's blobs, its fields for the first records, and their types."""
    writer.compute()
    writer.update_annotations()
    function = PythonSteps(tuple(steps), writer.pixels, writer.annotations, writer.names)
    results = [dict(result) for result in writer.net.try_out(function.inputs, partial(function.probe, is_last))]
    return function, [*results], [ResultType.taken_from(result) for result in results]


def _add_map(writer: ImageWriter, function: PythonSteps, results: Sequence[Mapping[str, Any]]) -> OpDef:
    fields = describe(results)
    if any(step.takes_target for step in function.steps):  # such a step may drop boxes from any record
        by_box = [writer.names[role] for role in function.annotations.blobs if role != "masks"]
        fields = [replace(f, dims=(None, *f.dims[1:])) if f.name in by_box and f.dims else f for f in fields]
    op = writer.net.add_function(function.inputs, function, fields)
    op.name = function.description
    return op


def _return_from_python(writer: ImageWriter, steps: Sequence[PythonStep]) -> OpDef:
    """Appends the steps' Map, and points the writer at its results. They must be images that operators take."""
    function, results, types = _try_steps(writer, steps, is_last=False)
    kind, *others = {found.image for found in types}
    if others or kind is None:
        raise Untranslatable
    op, names = _add_map(writer, replace(function, expected=kind), results), writer.names
    layout = "HWC" if kind.python_type == "pil" else "CHW"
    writer.pixels = Pixels(
        names["image"], layout, kind.channels, kind.dtype, kind.python_type, kind.dtype, has_layout=False
    )
    moved = {role: names[role] for role in writer.annotations.blobs}
    writer.annotations = replace(
        writer.annotations, mask=moved.get("masks"), boxes=moved.get("boxes"), labels=moved.get("labels")
    )
    writer.has_fixed_size = False
    return op


def _allow_any_size(writer: ImageWriter, op: OpDef) -> None:
    """Makes a Map's image and mask ragged. Its first records may have had one size only by chance."""
    blobs = writer.net.workspace.blobs
    held: Any = blobs[op.input[0]]
    layouts = {
        writer.names["image"]: "HWC" if held.function.expected.python_type == "pil" else "CHW",
        writer.names.get("masks"): writer.annotations.mask_layout,
    }
    fields = []
    for field in held.fields:
        layout = layouts.get(field.name, "")
        dims = tuple(None if letter in "HW" else dim for letter, dim in zip(layout, field.dims, strict=False))
        fields.append(replace(field, dims=dims, layout=layout) if layout else field)
    blobs[op.input[0]] = RecordFunction(held.function, fields)


def _end_in_python(writer: ImageWriter, steps: Sequence[PythonStep]) -> Translated:
    function, results, (first, *_) = _try_steps(writer, steps, is_last=True)
    _add_map(writer, function, results)
    return Translated(first.views, first.bfloat16, STRUCTURES.get(first.structure))
