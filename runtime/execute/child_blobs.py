"""The blobs of a child workspace."""

from collections import ChainMap
from typing import Any, Self

from blobflow.runtime.op.context import Blobs


class ChildBlobs(ChainMap[str, Any]):
    """New blobs stay here. Those that the parent already has are shared with it."""

    def __init__(self, parent: Blobs) -> None:
        super().__init__({}, parent)

    def __setitem__(self, name: str, value: Any) -> None:
        own, parent = self.maps
        (parent if name not in own and name in parent else own)[name] = value

    def __ior__(self, written: Any) -> Self:  # type: ignore[override,misc]
        self.update(written)
        return self
