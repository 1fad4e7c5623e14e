"""Figures as text: a line for each as it is measured, and a table that puts each beside its peer."""

from collections.abc import Iterator, Sequence

from blobflow.tools.bench.harness import Figure
from blobflow.tools.output.tables import aligned

_HEADING = ("", "figure", "", "peer", "", "ratio", "target")
_NUMBER_COLUMNS = (2, 4, 5)


def figure_line(figure: Figure) -> str:
    return f"{figure.target:7} {figure.what:66}{_number(figure):>11} {figure.unit:10} {_verdict(figure)}".rstrip()


def figure_table(*benchmarks: Sequence[Figure]) -> list[str]:
    """Formats each benchmark's figures as table rows: one for each comparison, and one for each uncompared figure."""
    return aligned([_HEADING, *(row for figures in benchmarks for row in _rows(figures))], _NUMBER_COLUMNS)


def _rows(figures: Sequence[Figure]) -> Iterator[tuple[str, ...]]:
    latest = {(figure.target, figure.what, figure.subject, figure.peer): figure for figure in figures}
    compared = {(ratio.target, what) for ratio in figures if ratio.peer for what in (ratio.subject, ratio.peer)}
    for figure in latest.values():
        if figure.peer:
            ours, peer = (latest[figure.target, what, "", ""] for what in (figure.subject, figure.peer))
            verdict = _verdict(figure) or _verdict(ours)
            yield figure.target, ours.what, _amount(ours), peer.what, _amount(peer), f"{_number(figure)}x", verdict
        elif not figure.subject and (figure.target, figure.what) not in compared:
            yield figure.target, figure.what, _amount(figure), "", "", "", _verdict(figure)


def _number(figure: Figure) -> str:
    return "" if figure.value is None else f"{figure.value:,.0f}" if figure.value >= 100 else f"{figure.value:.3g}"


def _amount(figure: Figure) -> str:
    return f"{_number(figure)} {figure.unit}".strip()


def _verdict(figure: Figure) -> str:
    return figure.goal + {True: ": met", False: ": MISSED", None: ""}[figure.met]
