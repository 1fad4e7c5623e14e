"""What an operator's `gradient` method works with, and the two policies of operators that have no gradient."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from blobflow.proto import NetDef
from blobflow.proto.errors import NetError
from blobflow.runtime.ir.spec import Spec


class Sparse(NamedTuple):
    """A gradient that is zero but for the rows at `indices`, which may repeat. `values` has a row for each index."""

    indices: str
    values: str


# For each input in order, its gradient blob, or None. The last Nones may be left out, and a lone blob is the first's.
Gradients: TypeAlias = str | Sequence[str | Sparse | None]


class Backward(Protocol):
    """One operator's part of a backward pass. Its blobs hold what the operator saw, whatever the net wrote later.

    A method may add operators for every input: those that no wanted gradient needs are dropped.
    """

    inputs: Sequence[str]
    specs: Sequence[Spec]  # of the inputs, which may be wholly unknown

    @property
    def x(self) -> str:
        """The first input."""
        return self.inputs[0]

    @property
    def y(self) -> str:
        """The first output."""
        return self.output(0)

    @property
    def dy(self) -> str:
        """The gradient of the first output."""
        return self.grad(0)

    def output(self, index: int) -> str:
        """An output. If it is optional and the net leaves it out, the operator is given it."""

    def grad(self, index: int) -> str:
        """The gradient of an output, which is zeros if the loss does not depend on it."""

    def has_grad(self, index: int) -> bool:
        """Whether the loss depends on an output."""

    def wants(self, index: int) -> bool:
        """Whether an input's gradient will be used."""

    def add(self, type: str, /, *inputs: str, **arguments: Any) -> str:
        """Adds an operator, and gives its output."""
        return self.add_many(type, 1, *inputs, **arguments)[0]

    def add_many(self, type: str, outputs: int, /, *inputs: str, **arguments: Any) -> list[str]:
        """Adds an operator with this many outputs."""

    def gradient_op(self, type: str, /, *inputs: str, outputs: int = 1, **arguments: Any) -> list[str]:
        """Adds a gradient operator, which inherits the forward operator's arguments besides those given here."""

    def alone(self) -> NetDef:
        """A net that holds only this operator, with no device and with numbered blobs."""

    def zeros(self, like: str) -> str:
        """Zeros in a blob's shape and dtype."""

    def summed(self, parts: Sequence[str]) -> str:
        """The sum of several gradients of one blob."""


def stops(operator: object, g: Backward) -> Gradients:
    """`gradient = stops`: the outputs count as constants, and nothing flows back to the inputs."""
    return ()


@dataclass(frozen=True)
class Refusal:
    reason: str

    def __call__(self, g: Backward) -> Gradients:
        raise NetError(
            f"it has no gradient: {self.reason}", "put a StopGradient after it, or leave its inputs out of wrt"
        )


def refuses(reason: str) -> Callable[..., Any]:
    """`gradient = refuses(reason)`: asking for a gradient through the operator is an error that names it."""
    return Refusal(reason)


UNSTATED = refuses("it states none")  # the policy of an operator that defines no `gradient`
