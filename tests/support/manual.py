"""The examples of the README and the manual."""

import re

import pytest

from blobflow.runtime.op import registry
from support.command import ROOT

PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))]


def blocks(page):
    """The language and the text of each."""
    return re.findall(r"^```(\w*)\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def examples(page, language):
    return [code for stated, code in blocks(page) if stated == language]


@pytest.fixture
def own_registry():
    """Forgets the operators that a test registers. The built-in ones are loaded on first use, and must stay."""
    before = set(registry._operators)
    yield
    for name in registry._operators.keys() - before:
        if not registry._operators[name].__module__.startswith("blobflow."):
            del registry._operators[name]
