"""The table of translation rules, and the checks of arguments that the rules of several libraries share."""

import math
import numbers
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from blobflow.streaming.nets.transforms.image_writer import ImageWriter, Untranslatable

Translate: TypeAlias = Callable[[ImageWriter, Any], None]

V1, V2 = "torchvision.transforms", "torchvision.transforms.v2"
PRESETS = f"{V1}._presets"  # what `weights.transforms()` returns
_COMPOSITIONS = (f"{V1}.Compose", f"{V2}.Compose", "torch.nn.Sequential")
# The modules through which classes are named. A rule's key is one of them and a class's name.
_MODULES = (V1, V2, PRESETS, "torch.nn", "timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")
FILTERS = {"nearest": "nearest", "bilinear": "linear", "bicubic": "cubic"}
_PILLOW_FILTERS = {0: "nearest", 2: "bilinear", 3: "bicubic"}


class Rule(NamedTuple):
    translate: Translate
    moves_pixels: bool  # so a mask or boxes would have to follow


_RULES: dict[str, Rule] = {}


def rule(*types: str, moves_pixels: bool = False) -> Callable[[Translate], Translate]:
    """Registers a function that writes a step's operators. A name with no module is torchvision's, in v1 and v2."""

    def register(translate: Translate) -> Translate:
        for name in types:
            keys = [name] if "." in name else [f"{V1}.{name}", f"{V2}.{name}"]
            _RULES.update(dict.fromkeys(keys, Rule(translate, moves_pixels)))
        return translate

    return register


def exact_type(step: Any) -> str:
    """Returns the public name of a library's class, or "" for a subclass or an object whose behaviour was changed."""
    kind, own = type(step), getattr(step, "__dict__", {})
    if any(callable(getattr(kind, name, None)) or name.startswith("_forward") and own[name] for name in own):
        return ""  # a method was replaced, or the module has hooks
    homes = (module for module in _MODULES if getattr(sys.modules.get(module), kind.__name__, None) is kind)
    return next((f"{module}.{kind.__name__}" for module in homes), "")


def rule_for(step: Any) -> Rule | None:
    return _RULES.get(exact_type(step))


def parts_of(step: Any) -> list[Any] | None:
    """Returns the steps of a composition, or None if `step` is not one."""
    return list(getattr(step, "transforms", step)) if exact_type(step) in _COMPOSITIONS else None


def translate(writer: ImageWriter, step: Any) -> None:
    """Writes a step's operators. Raises Untranslatable if any part of it has none."""
    if (parts := parts_of(step)) is not None:
        for part in parts:
            translate(writer, part)
    elif found := rule_for(step):
        found.translate(writer, step)
    else:
        raise Untranslatable


def require(condition: object) -> None:
    if not condition:
        raise Untranslatable


def is_v2(step: Any) -> bool:
    return isinstance(step, getattr(sys.modules.get(V2), "Transform", ()))


def mode_name(interpolation: Any) -> str:
    """Returns the name of an interpolation that is given by name, as torchvision's enum or as Pillow's number."""
    value = getattr(interpolation, "value", interpolation)
    return str(_PILLOW_FILTERS.get(value, value))


def filter_of(interpolation: Any) -> str:
    """Returns the `interp_type` of one of Pillow's filters, or of timm's random choice between two."""
    if isinstance(interpolation, list | tuple):
        require(sorted(map(mode_name, interpolation)) == ["bicubic", "bilinear"])
        return "random"
    name = mode_name(interpolation).removesuffix("-exact")
    require(name in FILTERS)
    return FILTERS[name]


def numbers_of(values: Any, *counts: int) -> list[float]:
    """Returns one number or a sequence as a list, which must have one of those lengths."""
    items = values.reshape(-1).tolist() if hasattr(values, "reshape") else values
    items = list(items) if isinstance(items, list | tuple) else [items]
    require(len(items) in counts and all(isinstance(item, numbers.Real) and math.isfinite(item) for item in items))
    return list(map(float, items))


def whole_numbers(values: Any, *counts: int) -> list[int]:
    items = numbers_of(values, *counts)
    require(all(item.is_integer() for item in items))
    return list(map(int, items))


def levels_of(fill: Any, channels: int | None) -> list[int]:
    """Returns a fill colour for uint8 pixels. None is black."""
    levels = whole_numbers(0 if fill is None else fill, 1, channels or 1)
    require(all(0 <= level <= 255 for level in levels))
    return levels


def require_pil(writer: ImageWriter) -> None:
    require(writer.pixels.python_type == "pil")


def require_policy_input(writer: ImageWriter) -> None:
    """A policy mixes warps with colour changes, so nothing can follow it. On tensors its warps have other edges."""
    require(writer.pixels.python_type == "pil" and not writer.annotations)
