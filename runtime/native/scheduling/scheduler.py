"""Turns nodes into jobs: decides what is fused, and how each tensor lies in memory.

Nodes are visited in order. A pointwise node or a reduction joins the open group of one of its inputs if it can, also
through reshapes and transpositions. A group is closed, and becomes a job, once something needs one of its values in
memory. It then stores only what is needed outside it, if possible straight into a concatenation or an output.
"""

import contextlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from blobflow.runtime.ir.symbolic import hint_of
from blobflow.runtime.native.nodes import (
    ASSEMBLE,
    CHECK,
    FILL,
    KERNEL,
    REDUCTIONS,
    SCAN,
    VIEWS,
    Node,
    Recurrence,
    ancestors,
)
from blobflow.runtime.native.scheduling.groups import MAX_STEPS, Group, Member, Unfusable, position_in
from blobflow.runtime.native.tasks import Job, Loop
from blobflow.runtime.native.views import Index, Sizes, View, matching_axes

_LEAST_RUN = 8  # a reduction does not keep a layout whose innermost axis is shorter
_MAX_DEFERRED = 12  # inputs of an expression that waits for its consumer, so that any group can start with it


class Scheduler:
    """Schedules the `results` and the `checks`. `memory` has a view for each node that is given.

    A result that is a key of `targets` is written there if its kernel can, and otherwise `view_of` says where it is.
    """

    def __init__(
        self,
        memory: Mapping[Node, View],
        results: Sequence[Node],
        checks: Collection[Node],
        targets: Mapping[Node, View],
    ) -> None:
        self.jobs: list[Job | Loop] = []
        self._memory, self._targets, self._results = dict(memory), dict(targets), set(results)
        self._members: dict[Node, Member] = {}  # of the open groups
        self._groups: dict[Group, None] = {}
        # Pointwise nodes that are in no group yet, since none of their inputs was, with the size of their expression.
        self._deferred: dict[Node, int] = {}
        self._widened: set[Node] = set()  # those that were deferred although their input may be in a group
        self._part_of: dict[Node, tuple[Node, Index]] = {}
        self._assembled: dict[Node, View] = {}
        # For each node, the consumers of it or its views that have not found it in their own group.
        self._uses = Counter(results)
        nodes = [node for node in ancestors([*results, *checks], memory) if node not in memory]
        for node in reversed(nodes):
            for source in node.inputs:
                self._uses[source] += self._uses[node] if node.kind in VIEWS else 1
            if node.kind == ASSEMBLE and node.attribute[1]:
                self._part_of |= {x: (node, index) for x, index in zip(node.inputs, node.attribute[0], strict=True)}
        for node in nodes:
            self._visit(node)
        for node in sorted(self._results, key=lambda node: -node.number):  # the last takes earlier ones into its group
            if node in self._deferred:
                self._open(node)
        for group in list(self._groups):
            self._close(group)

    def view_of(self, node: Node) -> View:
        """Returns where a node is in memory, and first schedules what is needed to get it there."""
        if node in self._deferred:
            self._open(node)
        if node in self._members:
            self._close(self._members[node].group)
        if node not in self._memory and node.kind == FILL:
            self.write(node, view := View.dense(node.shape, node.dtype))
            self._memory[node] = view
        elif node not in self._memory:
            self._place_view(node)
            return self.view_of(node)
        return self._memory[node]

    def write(self, node: Node, target: View) -> None:
        """Schedules a copy of the node into `target`, unless it was computed there."""
        source = None if node.kind == FILL else self.view_of(node)
        if source is None or source.buffer is not target.buffer or source != target:
            order = target.order()
            group = Group(target.transpose(order).shape)
            step = group.scalar(node) if source is None else group.operand(source.transpose(order))
            group.sources[node.source] = None
            self.jobs += filter(None, [group.job([(step, target.transpose(order))])])

    def _visit(self, node: Node) -> None:
        if node.kind in VIEWS:
            self._visit_view(node)
        elif node.kind == KERNEL:
            group = Group(node.shape, node, list(map(self.view_of, node.inputs)))
            self._admit(node, Member(group, 0, position_in(node.shape), node, False))
            if not node.attribute.fuses:
                self._close(group)
        elif node.kind == ASSEMBLE:
            layouts = filter(None, map(self._layout_of, node.inputs))
            whole = self._storage(node, next(layouts, position_in(node.shape)).order())
            for part, index in zip(node.inputs, node.attribute[0], strict=True):
                self.write(part, whole.slice(index))
            self._memory[node] = whole
        elif node.kind == SCAN:
            self._visit_scan(node)
        elif self._widens(node):
            self._widened.add(node)
            self._deferred[node] = 1 + self._deferred.get(node.inputs[0], 1)
        elif node.kind != FILL and not self._join(node):
            self._deferred[node] = size = 1 + sum(self._deferred.get(source, 1) for source in node.inputs)
            if node.kind in REDUCTIONS or node.kind == CHECK or size > 2 * _MAX_DEFERRED:
                self._open(node)

    def _widens(self, node: Node) -> bool:
        """Whether a node is part of dequantizing bytes. That waits for its consumer, so that the bytes are stored."""
        if node.kind == "cast":
            return node.inputs[0].dtype.kind in "iu" and node.inputs[0].dtype.itemsize == 1 < node.dtype.itemsize
        is_scaling = node.kind in ("subtract", "multiply") and node.inputs[1].kind in (FILL, "broadcast")
        return is_scaling and node.inputs[0] in self._widened and self._deferred.get(node.inputs[0], 4) < 4

    def _visit_view(self, node: Node) -> None:
        (source,) = node.inputs
        if source in self._deferred:
            self._open(source)
        if (member := self._members.get(source)) and node.kind not in ("slice", "windows"):
            if position := getattr(member.position, node.kind)(node.attribute):
                return self._admit(node, member._replace(position=position))
            if not member.position.is_broadcast:  # the group may be able to store it in the layout that is needed
                order = _orders_for(node, member.position)[0]
                self._targets.setdefault(source, View.dense(source.shape, source.dtype, order))
        self._place_view(node)

    def _place_view(self, node: Node) -> None:
        """Takes a view of memory. Where strides cannot express it, opens a group that starts as a copy."""
        source = self.view_of(node.inputs[0])
        if view := getattr(source, node.kind)(node.attribute):
            self._memory[node] = view
            return
        old, new = _orders_for(node, source)
        group = Group(source.transpose(old).shape)
        step = group.operand(source.transpose(old))
        self._admit(node, Member(group, step, position_in(node.shape, new), node, False))

    def _visit_scan(self, node: Node) -> None:
        step: Recurrence = node.attribute
        count, steps = len(step.states), node.shape[1] - 1
        history = self._memory[node] = View.dense(node.shape, node.dtype)
        first, direction = (steps, -1) if step.reverse else (0, 1)
        states = [_element(_element(history, i, 0), first, direction) for i in range(count)]
        for source, state in zip(node.inputs, states, strict=False):
            self.write(source, state._replace(advance=0))
        memory = dict(zip(step.states, states, strict=True))
        for element, sequence in zip(step.elements, node.inputs[count:], strict=False):
            memory[element] = _element(self.view_of(sequence), first - step.reverse, direction)
        memory |= {x: self.view_of(x) for x in node.inputs[count + len(step.elements) :] if x.kind != FILL}
        targets = [state._replace(offset=state.offset + state.advance) for state in states]
        body = Scheduler(memory, step.results, (), dict(zip(step.results, targets, strict=True)))
        for result, target in zip(step.results, targets, strict=True):
            body.write(result, target)
        self.jobs.append(Loop([job for job in body.jobs if isinstance(job, Job)], steps, False, [node.source]))

    def _join(self, node: Node) -> bool:
        """Adds a pointwise node or a reduction to the open group of an input, the latest first, if one can take it."""
        members = [self._members[source] for source in map(self._unwidened, node.inputs) if source in self._members]
        for member in sorted(members, key=lambda member: -member.root.number):
            group, shape = member.group, node.inputs[0].shape
            if member.position.is_broadcast:  # perhaps it is a row's statistic, and the node has the shape of the rows
                others = [other for other in group.members.values() if not other.position.is_broadcast]
                frames = [other.position for other in others if not other.is_reduced] + [group.space(False)]
                frames += self._frames_of_operands(node, group) if any(group.reduced) else []
                choices = [(frame, False) for frame in frames if _is_same(frame.shape, shape)][:2]
            else:
                choices = [(member.position, member.is_reduced)]
            if any(group.is_open and self._extend(group, node, *choice) for choice in choices):
                return True
        return False

    def _unwidened(self, node: Node) -> Node:
        return self._unwidened(node.inputs[0]) if node in self._widened and node in self._deferred else node

    def _frames_of_operands(self, node: Node, group: Group) -> list[View]:
        """Positions that the node would have if it filled the group's space in the order of an input in memory."""
        layouts = [
            layout for x in node.inputs if (layout := self._layout_of(x)) and layout.size == group.space(False).size
        ]
        return [position_in(layout.shape, layout.order()) for layout in layouts]

    def _open(self, node: Node) -> None:
        """Starts a group for a deferred node."""
        if node in self._widened and self._join(node):
            return
        shape, layout = node.inputs[0].shape, self._layout_of_inputs(node)
        is_narrow = layout and node.kind in REDUCTIONS and layout.run_length < _LEAST_RUN <= shape[-1]
        position = position_in(shape, layout.order() if layout and not is_narrow else None)
        space, latest = position.transpose(position.order()).shape, next(reversed(self._groups), None)
        # Neighbouring reductions of one space, as in a normalisation's gradient, share their passes.
        is_sibling = node.kind in REDUCTIONS and latest is not None and any(latest.reduced) and latest.shape == space
        if latest and is_sibling and self._extend(latest, node, position, False):
            return
        if not self._extend(Group(space), node, position, False):
            for source in node.inputs:  # the expression has too many operands for one kernel
                if source.kind != FILL:
                    self.view_of(source)
            self._open(node)

    def _layout_of_inputs(self, node: Node) -> View | None:
        """That of the latest input, which in a residual sum is the layer's own result."""
        return next(filter(None, map(self._layout_of, sorted(node.inputs, key=lambda x: -x.number))), None)

    def _layout_of(self, node: Node) -> View | None:
        """A view in whose order the node is, or will naturally be, in memory."""
        if node in self._deferred:
            return self._layout_of_inputs(node)
        if node.kind in VIEWS and node not in self._members and node not in self._memory:
            self._place_view(node)
        view = self._members[node].position if node in self._members else self._memory.get(node)
        return None if view is None or view.is_broadcast else view

    def _extend(self, group: Group, node: Node, position: View, is_reduced: bool) -> bool:
        """Adds the node and its deferred inputs to the group, where its inputs have this position, if that can be."""
        mark, added, found_inside = group.mark(), dict[Node, Member](), list[Node]()

        def step_of(source: Node) -> int:
            if source.kind == FILL:
                return group.scalar(source)
            if source in self._deferred and source not in added:
                add(source)
            member = added.get(source) or self._members.get(source)
            if member and member.group is group:
                if (
                    group.in_space(member.position, position, is_reduced).strides
                    != group.space(member.is_reduced).strides
                ):
                    raise Unfusable
                found_inside.append(member.root)
                return member.step
            view = self.view_of(source)
            if not group.is_open:
                raise Unfusable
            return group.operand(group.in_space(view, position, is_reduced))

        def add(new: Node) -> None:
            step = group.add_node(new, list(map(step_of, new.inputs)))
            added[new] = Member(group, step, position.strided(new.shape, position.strides), new, is_reduced)

        try:
            if len(group.steps) > MAX_STEPS - 4 or (node.kind in REDUCTIONS and is_reduced):
                raise Unfusable
            if node.kind in REDUCTIONS:
                group.reduce_over(position, node.attribute)
            add(node)
        except Unfusable:
            group.undo(mark)
            return False
        added[node] = added[node]._replace(is_reduced=is_reduced or node.kind in REDUCTIONS)
        self._uses.subtract(found_inside)
        for new, member in added.items():
            self._deferred.pop(new, None)
            self._admit(new, member)
        return True

    def _admit(self, node: Node, member: Member) -> None:
        self._members[node] = member.group.members[node] = member
        self._groups[member.group] = member.group.sources[node.source] = None

    def _close(self, group: Group) -> None:
        if not group.is_open:
            return
        group.is_open = False
        del self._groups[group]
        stores = []
        for node, member in group.members.items():
            del self._members[node]
            if member.root is node and self._uses[node] > 0:
                stores.append((member.step, self._store(member)))
        self.jobs += filter(None, [group.job(stores)])

    def _store(self, root: Member) -> View:
        """Chooses the memory of a group's value, and returns it as a view with the axes of the iteration space."""
        group = root.group
        for node, member in group.members.items():
            if member.root is root.root and not member.position.is_broadcast:
                with contextlib.suppress(Unfusable):
                    if target := self._target_of(node, member.position.order()):
                        stored = group.in_space(target, member.position, member.is_reduced)
                        group.check_access(stored, stores=True)
                        self._memory[root.root] = group.from_space(stored, root)
                        return stored
        self._memory[root.root] = view = View.dense(root.root.shape, root.root.dtype, root.position.order())
        return group.in_space(view, root.position, root.is_reduced)

    def _target_of(self, node: Node, order: Sequence[int]) -> View | None:
        if node in self._targets or node in self._results or node not in self._part_of:
            return self._targets.get(node)
        whole, index = self._part_of[node]
        return self._storage(whole, order).slice(index)

    def _storage(self, whole: Node, order: Sequence[int]) -> View:
        """The memory of an assembled node, whose axes take the order of the first part that asks."""
        chain = [whole]  # each is a part of the next, as in a DenseNet, and so they can share one buffer
        while chain[-1] not in self._assembled and chain[-1] in self._part_of and chain[-1] not in self._results:
            chain.append(self._part_of[chain[-1]][0])
        for node in reversed(chain):
            if node not in self._assembled:
                self._assembled[node] = self._target_of(node, order) or View.dense(node.shape, node.dtype, order)
        return self._assembled[whole]


def _is_same(a: Sizes, b: Sizes) -> bool:
    """Shapes whose examples differ count as different, with no guard. They would be equal only by chance."""
    return [*map(hint_of, a)] == [*map(hint_of, b)] and a == b


def _element(sequence: View, first: int, direction: int) -> View:
    """One element along the first axis, which advances in this direction."""
    element = sequence.strided(sequence.shape[1:], sequence.strides[1:], first * sequence.strides[0])
    return element._replace(advance=direction * sequence.strides[0])


def _orders_for(node: Node, source: View) -> tuple[list[int], list[int]]:
    """Returns the orders of axes, before and after it, for a copy that makes a reshape or `contiguous` possible.

    A reshape keeps what it can of the source's order, so that a channel shuffle leaves the channels innermost.
    """
    if node.kind == "contiguous":
        return list(range(len(node.shape))), list(range(len(node.shape)))
    runs = matching_axes(source.shape, node.shape)
    strides = [[abs(source.strides[axis]) for axis in old if source.strides[axis] != 0] for old, _ in runs]
    if all(strides):
        runs = [runs[i] for i in sorted(range(len(runs)), key=lambda i: -min(strides[i]))]
    old, new = ([axis for run in runs for axis in run[side]] for side in (0, 1))
    return (
        [axis for axis in range(len(source.shape)) if axis not in old] + old,
        [axis for axis in range(len(node.shape)) if axis not in new] + new,
    )
