"""Choices that need concrete sizes, such as of a GPU's kernel, in a block whose sizes are symbolic.

A library plans for one shape, and may decline another. Guards cannot describe that, so a rewrite gets the answer for
the sizes' hints, and each shape that is bound later asks again.
"""

from functools import partial
from typing import Any, Generic, TypeVar

from blobflow.runtime.ir.templates import Template
from blobflow.runtime.ir.values import Array
from blobflow.runtime.op.tuning import Kernel

T = TypeVar("T")


class ChoiceChanged(Exception):
    """A shape gets another kind of kernel than the block was rewritten for."""


class Choice(Generic[T]):
    """The `answer` of a function whose positional arguments may hold symbolic sizes. It is called with numbers."""

    def __init__(self, question: partial[T]) -> None:
        self._ask, self._arguments = partial(question.func, **question.keywords), Template(question.args)
        self.answer = self._ask(*self._arguments.with_hints())
        self._traits = _traits(self.answer)

    def sizes(self) -> list[Any]:
        return self._arguments.sizes

    def bound(self, values: Array) -> T:
        """Returns the answer for these values of the sizes. Raises ChoiceChanged unless it can replace the first."""
        answer = self._ask(*self._arguments.filled(values.tolist()))
        if _traits(answer) != self._traits:
            raise ChoiceChanged
        return answer


def _traits(answer: object) -> object:
    """Returns all that a rewrite may have relied on."""
    return answer.interface() if isinstance(answer, Kernel) else type(answer)
