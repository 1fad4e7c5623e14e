"""Runs operators eagerly. Each operator has a class here, whose instances are called directly on arrays.

A class takes the operator's arguments as keywords, which `help(bf.ops.Scale)` lists. Classes are created on first
access, so operators that users register are here too.

Examples
--------
>>> scale = bf.ops.Scale(max_batch_size=64, device="cpu", scale=2)
>>> scale(np.float32([1, 2]))
array([2., 4.], dtype=float32)
"""

import inspect as _inspect
from dataclasses import MISSING as _MISSING
from typing import Any as _Any

from blobflow.builder import calls as _calls
from blobflow.ops.instance import Instance as _Instance
from blobflow.ops.reader import ReaderInstance as _ReaderInstance
from blobflow.runtime.op import arguments as _arguments
from blobflow.runtime.op import base as _operator
from blobflow.runtime.op import registry as _registry
from blobflow.runtime.transforms.reading import Reading as _Reading

_classes: dict[type, type] = {}


def __getattr__(name: str) -> _Any:
    if name == "__all__":
        return __dir__()
    if name.startswith("_"):
        raise AttributeError(name)
    kind = _registry.find(name)
    return _classes.get(kind) or _classes.setdefault(kind, _class_for(kind))


def __dir__() -> list[str]:
    return list(_registry.registered())


def _class_for(kind: type[_operator.Operator]) -> type:
    base, kinds = _Instance, [kind]
    if issubclass(kind, _Reading):
        base, kinds = _ReaderInstance, _ReaderInstance.chain(kind)
    _, *common, _ = _inspect.signature(_Instance.__init__).parameters.values()
    keywords = {parameter.name: parameter.replace(annotation=parameter.empty) for parameter in common}
    for name, parameter in (item for each in kinds for item in _arguments.parameters(each).items()):
        default = _inspect.Parameter.empty if parameter.default is _MISSING else parameter.default
        keywords.setdefault(name, _inspect.Parameter(name, _inspect.Parameter.KEYWORD_ONLY, default=default))
    members = {
        "operator": kind,
        "__module__": __name__,
        "__doc__": f"{_calls.described(kind)}\n\n{_inspect.getdoc(base)}",
        "__signature__": _inspect.Signature(list(keywords.values())),
    }
    return type(kind.__name__, (base,), members)
