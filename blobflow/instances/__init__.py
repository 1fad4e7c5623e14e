"""Operators that are called directly on arrays. `bf.ops` offers a class for each."""

from blobflow.instances.instance import Instance
from blobflow.instances.reader import ReaderInstance

__all__ = ["Instance", "ReaderInstance"]
