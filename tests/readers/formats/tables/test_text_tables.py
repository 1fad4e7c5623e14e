"""CSV as people and spreadsheets save it, and JSON Lines."""

import csv
import gzip
import io
import json
import random

import pytest

import blobflow as bf
from support.data_sets import rows, saved
from support.tables import records

CLEAN = 'id,name,score\n1,café,0.5\n2,"a, ""b""\nc",-12.25\n3,,7\n'
RECORDS = [
    {"id": 1, "name": "café", "score": 0.5},
    {"id": 2, "name": 'a, "b"\nc', "score": -12.25},
    {"id": 3, "name": "", "score": 7},
]


def written(table, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(table)
    return text.getvalue()


CELLS = list(csv.reader(io.StringIO(CLEAN)))
SAVED = {
    "clean": CLEAN.encode(),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "UTF-16": written(CELLS, delimiter="\t").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN.strip().encode(),
    "CRLF": written(CELLS).encode(),
    "all quoted": written(CELLS, quoting=csv.QUOTE_ALL).encode(),
    "semicolons": written(CELLS, delimiter=";").encode(),
    "decimal commas": written(CELLS, delimiter=";").replace(".", ",").encode(),
    "stated delimiter": ("sep=;\r\n" + written(CELLS, delimiter=";")).encode(),
    "empty rows": written([[], *CELLS[:2], ["", "", ""], [], *CELLS[2:], ["", "", ""]]).encode(),
    "title": written([["Scores, 2024"], [], *CELLS]).encode(),
    "padded title": written([["Scores", "", ""], *CELLS], delimiter=";").encode(),
    "empty columns": written([["", *row, "", ""] for row in CELLS]).encode(),
}


@pytest.mark.parametrize("data", SAVED.values(), ids=list(SAVED))
def test_a_csv_as_spreadsheets_save_it_reads_as_the_clean_one(data, tmp_path):
    assert records(bf.stream(saved(tmp_path / "a.csv", data))) == RECORDS


NUMBERS = "x,y\n" + "1,2\n" * 20
REFUSED = {
    "no header": ("1,0.5\n7,2\n", "line 1 has values where the header should be"),
    "empty": ("\n\n", "it is empty"),
    "short row": (NUMBERS + "3\n", "row 20: line 22: its number of cells is 1, but the header names 2"),
    "long row": (NUMBERS + "3,4,5\n", "line 22: its number of cells is 3"),
    "open quote": (NUMBERS + '3,"4\n', "line 22: a quote is not closed"),
    "stray word": (NUMBERS + "3,four\n", 'line 22: field "y" is "four", which is not a number'),
    "empty number": (NUMBERS + "3,\n", 'line 22: field "y" is null'),
    "thousands": (NUMBERS + '3,"1,234"\n', '"1,234", whose mark could be a decimal one or divide thousands'),
    "thousands or decimals": ("x;y\n1;1.200\n2;3\n", '"1.200", whose mark could be'),
    "points among decimal commas": ("x;y\n0,5;1.200\n", '"1.200", whose mark could be'),
    "one word among few numbers": ("x\n1\n2\n#DIV/0!\n4\n5\n", 'line 4: field "x" is "#DIV/0!"'),
    "sentences": ("text\nhello, world\nwell, well\n", "line 2 has one cell, so it could be a title or the header"),
    "same name": ("x,x\n1,2\n", "two columns have that name|no column that"),
    "Latin-1": ("x,y\n1,caf\udce9\n", 'line 2: field "y" is .*, which is not UTF-8'),
}


@pytest.mark.filterwarnings("ignore:.*left out column")
@pytest.mark.parametrize("text, cause", REFUSED.values(), ids=list(REFUSED))
def test_a_bad_or_ambiguous_csv_gets_its_cause(text, cause, tmp_path):
    with pytest.raises(bf.DataError, match=f"a.csv.*({cause})"):
        list(bf.stream(saved(tmp_path / "a.csv", text.encode(errors="surrogateescape"))))


def test_a_columns_type_follows_from_all_its_cells(tmp_path):
    path = saved(tmp_path / "a.csv", b"zip,late,flag\n" + b"12345,1,TRUE\n" * 200_000 + b"00501,2.5,false\n")
    assert records(bf.stream(path, indices=[0, 200_000])) == [
        {"zip": "12345", "late": 1, "flag": True},
        {"zip": "00501", "late": 2.5, "flag": False},
    ]
    assert rows(bf.stream(path, indices=[0], fields=[{"name": "late", "dtype": "string"}]), "late") == ["1"]


@pytest.mark.parametrize("dtype", ["float64", "float32", "int64", "int16"])
@pytest.mark.parametrize("cells", [["1", "-20", "300"], ["+1", " -20 ", '"300"']], ids=["plain", "decorated"])
def test_a_column_of_whole_numbers_reads_as_any_dtype_that_holds_them(cells, dtype, tmp_path):
    path = saved(tmp_path / "a.csv", "\n".join(["x,y", *(f"{cell},1.125" for cell in cells)]).encode())
    (batch,) = bf.stream(path, fields=[{"name": "x", "dtype": dtype}, "y"])
    assert batch["x"].dtype == dtype and batch["x"].tolist() == [1, -20, 300] and batch["y"].tolist() == [1.125] * 3
    with pytest.raises(bf.DataError, match="(?s)row 2.*300.*does not fit int8"):
        list(bf.stream(path, fields=[{"name": "x", "dtype": "int8"}]))


def test_json_strings_may_have_escapes_and_brackets_at_any_offset(tmp_path):
    rng = random.Random(0)
    texts = ["".join(rng.choices('abcdefghijklmé"\\\n{]', k=rng.randrange(40))) for _ in range(500)]
    lines = (json.dumps({"text": text}, ensure_ascii=False) for text in texts)
    assert rows(bf.stream(saved(tmp_path / "a.jsonl", "\n".join(lines).encode())), "text") == texts


def test_quoted_cells_may_span_the_pieces_of_a_large_file(tmp_path):
    rng = random.Random(0)
    texts = ["t" + "".join(rng.choices('ab,;"\n', k=30)) * rng.randrange(40) for _ in range(4000)]
    path = saved(tmp_path / "a.csv", written([["i", "text"], *enumerate(texts)]).encode())
    for _ in range(2):  # the second time through the cached index
        found = records(bf.stream(path, shuffle=True, buffer_mb=1, batch_size=500))
        assert sorted((record["i"], record["text"]) for record in found) == list(enumerate(texts))


def test_quotes_are_text_in_a_file_of_tabs_whose_writer_did_not_quote(tmp_path):
    path = saved(tmp_path / "a.tsv", b'text\tlabel\n"Hi," she said\t1\n"open\t0\n')
    assert rows(bf.stream(path), "text") == ['"Hi," she said', '"open']


def test_a_bad_line_of_json_is_a_bad_record(tmp_path):
    lines = [b'\xef\xbb\xbf{"x": 0}', b"", b'{"x": "one"}', b'{"y": [1], "x": 2}\r', b"[3]", b'{"x": 4.5}', b'{"x": 5']
    path = saved(tmp_path / "a.jsonl", b"\n".join(lines))
    with pytest.raises(bf.DataError, match="a.jsonl at row 1: line 3: "):
        list(bf.stream(path, fields=["x"]))
    skipping = bf.stream(path, fields=["x"], on_error="skip")
    assert rows(skipping, "x") == [0, 2, 4.5] and len(skipping.skipped) == 3
