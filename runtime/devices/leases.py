"""Gives GPU memory back to the driver when the workspace that used it has gone."""

from blobflow.runtime.devices import open_gpus


class MemoryLease:
    """A workspace and its executors share one. When the last of them drops it, the GPUs in `devices` release memory.

    An object's attributes are dropped in the order in which they were set, so each holder sets this one last.
    """

    def __init__(self) -> None:
        self.devices: set[str | None] = set()
        self._gpus = open_gpus()  # a module's globals may be gone when a finalizer runs

    def cancel(self) -> None:
        """Leaves the memory in the pool, for the next workspace."""
        self._gpus = {}

    def release(self) -> None:
        for name, gpu in tuple(self._gpus.items()):
            if name in self.devices:
                gpu.release_memory()

    def __del__(self) -> None:
        self.release()
