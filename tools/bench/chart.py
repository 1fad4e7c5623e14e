"""Draws the output of `blobflow bench --json` as an SVG bar chart: blobflow's rates beside the best peer's.

python -m blobflow.tools.bench.chart < docs/streaming.jsonl > docs/streaming.svg
"""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from blobflow.tools.bench.harness import Figure

_TITLES = {
    "S1": "Shuffled 3x32x32 records from an LMDB",
    "S4": "Records from a Python producer, through a queue",
    "S5": "Shuffled 3x32x32 records from a TFRecord",
    "S6": "500x375 JPEGs, with a random resized crop to 224",
}
_CAPTION = "Longer is faster. Each group has its own scale, and shows the fastest peer."
_BLOBFLOW_COLOR, _PEER_COLOR, _TEXT_COLOR = "#1f6feb", "#9aa4af", "#1f2328"
_WIDTH, _MARGIN, _ROW_HEIGHT, _BAR_LEFT, _LONGEST_BAR = 860, 16, 22, 280, 350  # in pixels

Bar = tuple[Figure, Figure | None]  # a rate, with its ratio to the peer if the rate is blobflow's


def chart(figures: Sequence[Figure]) -> str:
    """Returns the SVG text. Each benchmark that compares rates gets a group of bars, and other figures are left out."""
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "13"})
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    y = _MARGIN
    for target in dict.fromkeys(figure.target for figure in figures):
        if bars := list(dict.fromkeys(_bars(figure for figure in figures if figure.target == target))):
            _text(svg, _MARGIN, y, _TITLES.get(target, target)).set("font-weight", "bold")
            fastest = max(rate.value or 0 for rate, _ in bars)
            for rate, ratio in sorted(bars, key=lambda bar: bar[1] is None):
                y += _ROW_HEIGHT
                _draw_bar(svg, y, rate, ratio, round(_LONGEST_BAR * (rate.value or 0) / fastest))
            y += _ROW_HEIGHT + _MARGIN
    _text(svg, _MARGIN, y, _CAPTION).set("font-style", "italic")
    svg.set("viewBox", f"0 0 {_WIDTH} {y + _ROW_HEIGHT + _MARGIN}")
    indent(svg)
    return tostring(svg, encoding="unicode")


def _bars(figures: Iterable[Figure]) -> Iterator[Bar]:
    """Yields the two rates behind each ratio of one benchmark. A ratio follows the figures that it compares."""
    earlier: dict[str, Figure] = {}
    for figure in figures:
        earlier[figure.what] = figure
        if figure.peer and earlier[figure.peer].unit.endswith("/s"):
            yield earlier[figure.subject], figure
            yield earlier[figure.peer], None


def _draw_bar(svg: Element, y: int, rate: Figure, ratio: Figure | None, length: int) -> None:
    _text(svg, _BAR_LEFT - 8, y, rate.what).set("text-anchor", "end")
    color = _BLOBFLOW_COLOR if ratio else _PEER_COLOR
    SubElement(svg, "rect", x=str(_BAR_LEFT), y=str(y + 2), width=str(length), height="16", fill=color)
    _text(
        svg, _BAR_LEFT + length + 8, y, f"{rate.value:,.0f} {rate.unit}" + (f" ({ratio.value:.3g}x)" if ratio else "")
    )


def _text(svg: Element, x: int, row_top: int, text: str) -> Element:
    element = SubElement(svg, "text", x=str(x), y=str(row_top + 15), fill=_TEXT_COLOR)
    element.text = text
    return element


if __name__ == "__main__":
    print(chart([Figure(**json.loads(line)) for line in sys.stdin if line.strip()]))
