"""Formats a CostReport as text tables, and as the object that `--json` prints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from blobflow.proto.errors import counted
from blobflow.proto.tensors import dtype_name
from blobflow.runtime.ir.dims import show
from blobflow.runtime.ir.spec import Kind
from blobflow.tools.inspect.costs import BlobInfo, CostReport, OperatorCost, Total, add_up
from blobflow.tools.output.tables import Row, fits, table_lines
from blobflow.tools.output.terminal import scaled

_FIGURES = ("parameters", "multiply-adds", "FLOPs", "memory")


def as_object(report: CostReport) -> dict[str, Any]:
    """Returns the report for `--json`. Unknown figures are null, and `at_least` sums only the known terms."""
    totals = _totals(report)
    return {
        "name": report.name,
        **{key: list(map(_blob, getattr(report, key))) for key in ("inputs", "outputs", "parameters", "state")},
        "operators": [
            {
                "index": step.node.index,
                "type": step.node.type,
                "device": step.device,
                "inputs": [blob.name for blob in step.inputs],
                "outputs": list(map(_blob, step.outputs)),
                **{key: total.exact for key, total in _figures([step]).items()},
            }
            for step in report.steps
        ],
        "totals": {key: total.exact for key, total in totals.items()},
        "at_least": {key: total.at_least for key, total in totals.items()},
    }


def as_text(report: CostReport) -> str:
    """Returns the report as tables. The summary comes last, so that it stays in view on a terminal."""
    by_type = defaultdict(list)
    for step in report.steps:
        by_type[step.node.type].append(step)
    heaviest = sorted(by_type.items(), key=lambda item: -_figures(item[1])["flops"].at_least)
    ends = [("input", blob) for blob in report.inputs] + [("output", blob) for blob in report.outputs]
    tables: list[list[Row]] = [
        _narrowed([row for step in report.steps for row in _step_rows(step)]),
        [{"type": kind, "count": len(steps), **_cells(steps)} for kind, steps in heaviest],
        [{"": role, "blob": blob.name, **_spec_cells(blob)} for role, blob in ends],
    ]
    parts = ["\n".join(table_lines(rows, _FIGURES)) for rows in tables if rows]
    title = f'net "{report.name}": ' * bool(report.name) + counted(len(report.steps), "operator")
    return "\n\n".join([title, *parts, "\n".join(_summary(report))])


def _narrowed(rows: list[Row]) -> list[Row]:
    """Drops the least informative columns, as far as is needed to fit the terminal."""
    one_device = len({row["device"] for row in rows} - {None}) == 1
    for column in ["device"] * one_device + ["multiply-adds", "dtype"]:
        if rows and not fits(table_lines(rows, _FIGURES)):
            rows = [{key: cell for key, cell in row.items() if key != column} for row in rows]
    return rows


def _figures(steps: Sequence[OperatorCost]) -> dict[str, Total]:
    return {
        "parameters": add_up(blob.elements for step in steps for blob in step.parameters),
        "multiply_adds": add_up(step.cost.multiply_adds for step in steps),
        "flops": add_up(step.cost.flops for step in steps),
        "output_bytes": add_up(blob.own_bytes for step in steps for blob in step.outputs if not blob.role),
    }


def _totals(report: CostReport) -> dict[str, Total]:
    # An input of which nothing is known may be a weight whose net was not given.
    weights = [*report.parameters, *(blob for blob in report.inputs if blob.spec.kind is Kind.UNKNOWN)]
    return _figures(report.steps) | {
        "parameters": add_up(blob.elements for blob in weights),
        "parameter_bytes": add_up(blob.bytes for blob in weights),
        "state_bytes": add_up(blob.bytes for blob in report.state),
        "peak_bytes": report.peak,
    }


def _blob(blob: BlobInfo) -> dict[str, Any]:
    spec = blob.spec
    dtype = None if spec.dtype is None else dtype_name(spec.dtype)
    return {"name": blob.name, "kind": spec.kind, "dtype": dtype, "shape": spec.shape, "bytes": blob.bytes}


def _spec_cells(blob: BlobInfo) -> Row:
    if blob.spec.kind in (Kind.TENSOR, Kind.UNKNOWN):
        return {"dtype": dtype_name(blob.spec.dtype), "shape": show(blob.spec.shape)}
    return {"dtype": blob.spec.kind, "shape": ""}


def _cells(steps: Sequence[OperatorCost]) -> Row:
    cells = {}
    for heading, (number, is_whole) in zip(_FIGURES, _figures(steps).values(), strict=True):
        text = "" if not number else scaled(number, "B") if heading == "memory" else f"{number:,}"
        cells[heading] = text if is_whole else f"{text} + ?" if text else "?"
    return cells


def _step_rows(step: OperatorCost) -> Iterator[Row]:
    row = {"op": step.node.index, "type": step.node.type, "output": "", "dtype": "", "shape": ""}
    row |= {"device": step.device, **_cells([step])}
    if not step.outputs:
        yield row
    for at, blob in enumerate(step.used_outputs):
        yield (dict.fromkeys(row) if at else row) | {"output": blob.name, **_spec_cells(blob)}


def _summary(report: CostReport) -> Iterator[str]:
    totals = _totals(report)

    def stated(key: str, remark: str = "") -> str:
        number, is_whole = totals[key]
        if not (is_whole or number):
            return "unknown"
        text = scaled(number, "B") if key.endswith("bytes") else f"{number:,}"
        return f"{'at least ' * (not is_whole)}{text}{remark * bool(number)}"

    def rounded(key: str) -> str:
        return stated(key, f" ({scaled(totals[key].at_least)})" * (totals[key].at_least >= 1000))

    peak = report.peak_step
    where = f" at op {peak.node.index} ({peak.node.type}), besides parameters" if peak else ""
    yield f"parameters     {stated('parameters', ', in ' + scaled(totals['parameter_bytes'].at_least, 'B'))}"
    if report.state:
        yield f"other state    {stated('state_bytes')}"
    yield f"multiply-adds  {rounded('multiply_adds')}"
    yield f"FLOPs          {rounded('flops')}"
    yield f"all results    {stated('output_bytes')}"
    yield f"peak memory    {stated('peak_bytes', where)}"
