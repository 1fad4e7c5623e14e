"""Where a net's paths lead, and where it may read and write."""

import os
from dataclasses import dataclass
from pathlib import Path

from blobflow.proto.errors import NetError


@dataclass(frozen=True)
class Folder:
    root: Path = Path()
    writable: tuple[Path, ...] = ()  # besides the root
    sealed: bool = False  # for a loaded model: it reads only below the root, and writes nothing

    def to_read(self, name: str) -> Path:
        path = self._joined(name)
        if self.sealed and not _is_below(path, self.root):
            raise NetError(f"a model may not read {name}, which is outside its folder {self.root}")
        return path

    def to_write(self, name: str) -> Path:
        path = self._joined(name)
        if self.sealed:
            raise NetError(f"a model may not write files, but this one writes {name}")
        if not any(_is_below(path, allowed) for allowed in (self.root, *self.writable)):
            raise NetError(
                f"the net may not write {name}, which is outside its root {self.root}",
                "allow that folder with Workspace(allow_write=[...]) or --allow-write",
            )
        return path

    def _joined(self, name: str) -> Path:
        if not name or "\0" in name:
            raise NetError(f"{name!r} is not a path")
        return self.root / name


def _is_below(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
