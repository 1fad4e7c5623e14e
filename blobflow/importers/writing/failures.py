"""Collects what goes wrong in a translation, so that one error can list it all."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from blobflow.importers.imported_model import MOST_TYPES, with_uses
from blobflow.proto.errors import MAX_MISTAKES, Error, NetError, listed, raise_all
from blobflow.proto.limits import MAX_OPERATORS

# A loop's body is translated more than once, and so nested loops multiply the work. This bounds it.
_VISITS_PER_OPERATOR = 32


class Abandoned(Exception):
    """Ends the translation of an operator whose block has a failure that is already recorded."""


class Failures:
    """What a model of so many `operators` uses and blobflow lacks, by the operators' type, and the model's mistakes."""

    def __init__(self, path: Path, operators: int) -> None:
        self._path, self._mistakes = path, list[Error]()
        self._uses = Counter[str]()
        self._features: dict[str, dict[str, str]] = defaultdict(dict)
        self._visits_left = min(_VISITS_PER_OPERATOR * operators, 2 * MAX_OPERATORS)

    def visit(self, operators: int) -> None:
        """Counts a translation of a nested block."""
        self._visits_left -= operators + 1
        if self._visits_left < 0:
            raise NetError("its loops are nested too deeply to tell the shapes of their variables")

    def unsupported(self, kind: str, features: Sequence[str] = ()) -> None:
        """Records an unsupported operator. Without `features`, such as "fuse_relu=True", its whole type is."""
        self._uses[kind] += 1
        for feature in features:  # an attribute is shown with the first of its values
            self._features[kind].setdefault(feature.partition("=")[0], feature)

    def mistake(self, error: Error, place: str) -> None:
        error.place = f"{self._path}, {place}"
        if len(self._mistakes) < MAX_MISTAKES:
            self._mistakes.append(error)

    def raise_any(self, last_good: Sequence[str], remedy: str = "") -> None:
        """`last_good` are blobs before the first failure, and `remedy` another way out than to stop at one."""
        names = {kind: with_uses(kind, uses) for kind, uses in sorted(self._uses.items())}
        missing = [name for kind, name in names.items() if kind not in self._features]
        partial = [f"{names[kind]} with {listed(self._features[kind].values(), 4)}" for kind in sorted(self._features)]
        if names:
            stop = f"outputs={[*last_good[:1]]}" if last_good else "outputs="
            error = NetError(
                f"{self._path} uses operators or attributes that blobflow does not support:",
                f"{remedy and remedy + ', or '}load the model only up to a blob, with {stop} or --fetch",
            )
            error.details = [listed(missing, MOST_TYPES), *partial] if missing else partial
            self._mistakes.insert(0, error)
        raise_all(self._mistakes)
