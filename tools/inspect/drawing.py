"""Draws CostReports as a graph, with Graphviz."""

import html
import itertools
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence

from blobflow.proto.errors import Error
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Kind
from blobflow.tools.inspect.costs import BlobInfo, CostReport, OperatorCost
from blobflow.tools.output.terminal import one_line, scaled

_HOST, _GPU, _END, _FAINT, _COPY = "#dbe9f6", "#d9f0d3", "#fff3c4", "#555555", "#c0392b"
_LONGEST_NAME = 48
_MOST_LINES = 8  # the most outputs, or parameters, that an operator's box lists
_HEAD = """digraph {
graph [fontname="Helvetica" ranksep=0.25 nodesep=0.3 labelloc=t nslimit=5 mclimit=0.5]
node [fontname="Helvetica" fontsize=11 shape=plain]
edge [fontname="Helvetica" fontsize=9 arrowsize=0.6 color="#666666"]"""


def as_dot(reports: Sequence[CostReport]) -> str:
    """Returns the DOT source. Nodes are numbered, so that a net's names appear only in labels."""
    lines = [_HEAD]
    for number, report in enumerate(reports):
        title = _text(report.name or "net")
        lines += [f"subgraph cluster_{number} {{", f"label=<<b>{title}</b>> pencolor=none"]
        lines += [*_statements(report, f"n{number}_"), "}"]
    return "\n".join([*lines, "}\n"])


def as_svg(dot: str) -> bytes:
    try:
        return subprocess.run(["dot", "-Tsvg"], input=dot.encode(), capture_output=True, check=True).stdout
    except FileNotFoundError:
        hint = "install it (the package is graphviz in apt, brew and conda), or write the graph with --dot"
        raise Error("--svg needs Graphviz, and its program dot is not on the PATH", hint) from None
    except subprocess.CalledProcessError as error:
        raise Error(f"Graphviz failed: {error.stderr.decode(errors='replace').strip()[:500]}") from None


def _statements(report: CostReport, prefix: str) -> Iterator[str]:
    # Without their init net, weights look like inputs. Unlike data, they have no shape and are never a first input.
    leading = {step.inputs[0] for step in report.steps if step.inputs}
    ends = [blob for blob in report.inputs if blob in leading or blob.spec.shape is not None]
    inside = {*report.parameters, *report.state, *report.inputs} - {*ends}
    readers = Counter(blob for step in report.steps for blob in set(step.inputs))
    home = {blob: f"{prefix}in{at}" for at, blob in enumerate(ends)}
    boxes: dict[str, list[OperatorCost]] = {}
    edges: dict[tuple[str, str], str] = {}  # for each edge, the device that it copies to, or ""
    for step in report.steps:
        if step.outputs and inside.issuperset(step.outputs):
            continue  # the operator only makes a parameter
        taken = [blob for blob in dict.fromkeys(step.inputs) if blob not in inside]
        for blob in taken:
            if blob not in home:  # a handle from another net
                home[blob] = f"{prefix}in{len(ends)}"
                ends.append(blob)
        box = f"{prefix}{step.node.index}"
        if len(taken) == 1 and readers[taken[0]] == 1 and _continues(boxes.get(home[taken[0]], []), step, taken[0]):
            box = home[taken[0]]
        else:
            for blob in taken:
                edges[home[blob], box] = edges.get((home[blob], box)) or step.copies.get(blob, "")
        boxes.setdefault(box, []).append(step)
        home |= dict.fromkeys(step.outputs, box)
    yield from (_end(home[blob], blob) for blob in ends)
    for box, steps in boxes.items():
        colour = _HOST if steps[0].device == "cpu" else _GPU
        yield _box(box, colour, [_cell(step, inside, step is steps[-1]) for step in steps])
    for at, blob in enumerate(blob for blob in report.outputs if blob in home):
        yield _end(f"{prefix}out{at}", blob)
        edges[home[blob], f"{prefix}out{at}"] = ""
    for (tail, head), copy in edges.items():
        style = f' [color="{_COPY}" fontcolor="{_COPY}" style=dashed label=< to {_text(copy)}>]' if copy else ""
        yield f"{tail} -> {head}{style}"


def _continues(box: Sequence[OperatorCost], step: OperatorCost, blob: BlobInfo) -> bool:
    """Whether an operator joins the previous one's box: it must keep the Spec of that one's only result."""
    return (
        bool(box and step.outputs)
        and box[-1].used_outputs == [blob]
        and not blob.is_result
        and step.device == box[-1].device
        and step.outputs[0].spec.but(value=None) == blob.spec.but(value=None)
        and (blob.spec.shape is not None or step.outputs[0].name == blob.name)
    )


def _cell(step: OperatorCost, inside: set[BlobInfo], is_last: bool) -> list[str]:
    facts = [f"op {step.node.index}", step.device]
    if isinstance(flops := step.cost.flops, int) and flops:
        facts.append(scaled(flops, "FLOPs"))
    weights = []
    held = (blob for blob in dict.fromkeys(step.inputs) if blob in inside)
    for shape, (first, *alike) in itertools.groupby(held, lambda blob: blob.spec.shape):
        more = f" and {len(alike)} more" if alike else ""
        weights.append(_faint(f"{_text(first.name)}{more} {'' if shape is None else show(shape)}"))
    outputs = [f"{_text(blob.name)} &#160;{_held(blob)}" for blob in step.used_outputs if is_last]
    return [f"<b>{_text(step.node.type)}</b> &#160;{_faint(', '.join(facts))}", *_few(weights), *_few(outputs)]


def _held(blob: BlobInfo) -> str:
    spec = blob.spec
    if spec.kind not in (Kind.TENSOR, Kind.UNKNOWN):
        return spec.kind
    return "?" if spec.shape is None and spec.dtype is None else _escaped(str(spec))


def _few(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_LINES
    return lines if more <= 1 else [*lines[:_MOST_LINES], _faint(f"and {more} more")]


def _end(node: str, blob: BlobInfo) -> str:
    return _box(node, _END, [[f"<b>{_text(blob.name)}</b>", _held(blob)]])


def _box(node: str, colour: str, cells: Sequence[Sequence[str]]) -> str:
    rows = "<hr/>".join(
        '<tr><td><table border="0" cellpadding="0" cellspacing="1">'
        + "".join(f'<tr><td align="left">{line}</td></tr>' for line in lines)
        + "</table></td></tr>"
        for lines in cells
    )
    style = f'style="rounded" bgcolor="{colour}" color="#8899aa" cellborder="0" cellpadding="3" cellspacing="0"'
    return f"{node} [label=<<table {style}>{rows}</table>>]"


def _faint(markup: str) -> str:
    return f'<font color="{_FAINT}" point-size="9">{markup}</font>'


def _text(name: str) -> str:
    if len(name := str(name)) > _LONGEST_NAME:
        name = f"{name[: _LONGEST_NAME // 2]}…{name[1 - _LONGEST_NAME // 2 :]}"
    return _escaped(name) if name.strip() else "&#160;"  # Graphviz takes no empty text


def _escaped(text: str) -> str:
    """Escapes text for a Graphviz label, in which both markup and backslash sequences are special."""
    return html.escape(one_line(text).replace("\\", "\\\\"))
