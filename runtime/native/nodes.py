"""The backend's IR: a graph of primitive operations on tensors, in which equal nodes are one."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any

from blobflow.runtime.ir.spec import DType
from blobflow.runtime.native.views import Sizes

# A node's kind is one of these or the name of a pointwise primitive, whose inputs all have its shape.
INPUT = "input"  # its attribute is an SSA value of the net
ARRAY = "array"  # a constant: its attribute is the bytes
FILL = "fill"  # one number throughout: its attribute is that number's bytes or a symbolic size
VIEWS = frozenset({"transpose", "reshape", "broadcast", "slice", "windows", "contiguous"})  # methods of View
REDUCTIONS = {"sum": "add", "max": "maximum", "min": "minimum"}  # over the attribute's axes, which stay with size 1
ASSEMBLE = "assemble"  # its attribute is an Index for each input, and whether those are disjoint
KERNEL = "kernel"  # its attribute is a Producer
SCAN = "scan"  # its attribute is a Recurrence
PLACEHOLDER = "placeholder"  # an input of a recurrence's step
CHECK = "check"  # pointwise: declines the launch where its input is true

STRUCTURAL = frozenset({INPUT, ARRAY, FILL, ASSEMBLE, KERNEL, SCAN, PLACEHOLDER, *VIEWS, *REDUCTIONS})


@dataclass(eq=False, repr=False, slots=True)
class Node:
    kind: str
    inputs: tuple["Node", ...]
    attribute: Any
    shape: Sizes
    dtype: DType
    number: int  # in its trace, where it comes after its inputs
    source: Any  # the operator that first needed it


@dataclass(frozen=True)
class Recurrence:
    """One step of a scan. The scan's inputs are the first states, the sequences, and all else that the step reads."""

    states: tuple[Node, ...]
    elements: tuple[Node, ...]
    results: tuple[Node, ...]  # the next states
    reverse: bool


def ancestors(nodes: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """Returns the nodes and all that they need, in order. The search stops at the nodes that are `given`."""
    found, waiting = set(nodes), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in given:
            new = set(node.inputs) - found
            found |= new
            waiting += new
    return sorted(found, key=lambda node: node.number)
