import json
from pathlib import Path

import numpy as np

from blobflow.tools.output.tables import show_json, table_lines


def test_a_table_lines_up_whatever_its_cells_hold():
    rows = [{"name": "a\n\x1b[2J", "in_all": 1234567, "share": 0.5}, {"name": "b", "in_all": None, "share": 0.25}]
    assert table_lines(rows, share="{:.0%}".format) == [
        "name           in all  share",
        r"a\n\x1b[2J  1,234,567    50%",
        "b                        25%",
    ]


def test_json_is_strict(capsys):
    show_json([{"x": np.array([1.5, np.nan]), "n": np.int64(3), "key": b"k\xff", "path": Path("\x1bé")}])
    out = capsys.readouterr().out
    assert json.loads(out) == [{"x": [1.5, None], "n": 3, "key": "k\\xff", "path": "\x1bé"}] and out.isascii()
