"""The writer that Paddle's rules emit their operators with."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from blobflow.importers.paddle.variables import TENSOR_ARRAY, is_saved, variable_spec
from blobflow.importers.writing.writer import GraphWriter, NotTranslated, fill_value
from blobflow.proto.errors import NetError
from blobflow.proto.paddle_pb2 import VarDesc
from blobflow.proto.tensors import MAX_RANK
from blobflow.runtime.ir.dims import product
from blobflow.runtime.ir.spec import Spec

__all__ = ["NetWriter", "fill_value"]


class NetWriter(GraphWriter):
    """A GraphWriter that knows a program's declarations."""

    def __init__(self, name: str, variables: Mapping[str, VarDesc], names: Iterable[str], release: int) -> None:
        super().__init__(name, names)
        self.variables = variables
        self.release = release  # the Paddle version that saved the program: 2006002 for 2.6.2, or 0 if unknown
        self.complex: set[str] = set()  # the variables whose blobs hold complex numbers along a further axis
        self.readers: dict[str, Any] = {}  # readers' descriptions, which are emitted only when an operator reads them

    def is_array(self, name: str) -> bool:
        return name in self.variables and self.variables[name].type.type == TENSOR_ARRAY

    def elements(self, names: Sequence[str]) -> list[int | str]:
        """Returns the integers in small tensors: each as a number if it is known, and else as a blob."""
        items: list[int | str] = []
        for name in names:
            if not isinstance(count := product(self.shape(name)), int) or count > MAX_RANK:
                raise NotTranslated(f"sizes whose number is unknown or above {MAX_RANK}")
            for at, value in enumerate(self.spec(name).value or [None] * count):
                if not isinstance(value, int):
                    value = name if count == 1 else self.op("SliceAxes", [name], axes=[0], starts=[at], ends=[at + 1])
                items.append(value)
        return items

    def has(self, name: str) -> bool:
        return super().has(name) or (name in self.variables and is_saved(self.variables[name]))

    def first_read(self, name: str) -> Spec:
        if self.is_array(name):  # Paddle 2 has no operator that makes one
            return self.specs[self.op("CreateArray", [], name)]
        if not self.has(name):
            raise NetError(
                f'it reads "{name}", which is no feed, no weight and no result of an earlier operator',
                "the outputs that only training needs, such as XShape and Mask, are not computed",
            )
        self.weights[name] = variable_spec(self.variables[name]).but(lod_level=0)
        return self.weights[name]
