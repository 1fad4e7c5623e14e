"""A format is a store, a record format and one entry in the registry."""

import numpy as np
import pytest
from click.testing import CliRunner

import blobflow as bf
from blobflow.proto.file_types import FileType
from blobflow.readers.formats import registry
from blobflow.readers.formats.parsing.base import Parse, Parser
from blobflow.readers.formats.parsing.named import NamedFormat
from blobflow.readers.stores.mapped_file import MappedFile
from blobflow.tools import cli
from support.data_sets import add_to_registry
from support.manual import examples

MAGIC = b"INTS"


class IntFile(MappedFile):
    """After the magic number, each record is an int32."""

    def scan(self, limit):
        starts = np.arange(len(MAGIC), len(self.data), 4)[:limit]
        return [starts, np.full(len(starts), 4)]


class IntParser(Parser):
    def begin(self, records, allocate, in_place=()):
        column = allocate((len(records),), np.dtype(np.int32))

        def fill(first, stop):
            column[first:stop] = np.frombuffer(b"".join(records[row] for row in range(first, stop)), np.int32)

        return Parse([column], fill)


class IntFormat(NamedFormat):
    def members(self, record):
        return {"number": record}

    def decode(self, member, field):
        return np.frombuffer(member, np.int32).reshape(())

    def parser(self, fields):
        return IntParser(fields)


def test_one_entry_makes_a_format_known_to_streams_and_the_command(tmp_path, monkeypatch):
    file_type = FileType("a file of integers", MAGIC, db_type="ints", is_foreign=False)
    entry = registry.ContainerFormat("ints", IntFile, lambda _: IntFormat(), registry.by_rows(IntFile), file_type)
    add_to_registry(entry, monkeypatch)
    for shard, numbers in enumerate(np.arange(10, dtype=np.int32).reshape(2, 5)):
        (tmp_path / f"part{shard}").write_bytes(MAGIC + numbers.tobytes())

    batches = [batch["number"].tolist() for batch in bf.stream(tmp_path / "part*", batch_size=4)]
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    output = CliRunner().invoke(cli.command, ["db", "info", str(tmp_path / "part*")]).output
    assert "ints" in output and 'name: "number"' in output


@pytest.fixture
def manuals_format(monkeypatch):
    names = {}
    exec(*examples("docs/architecture.md", "python"), names)
    add_to_registry(names["entry"], monkeypatch)


@pytest.mark.usefixtures("manuals_format")
def test_the_manuals_format_is_read_by_its_suffix_or_its_db_type(tmp_path):
    for name, db_type in (("a.pairs", None), ("a.txt", "pairs")):
        (tmp_path / name).write_text("x=0.5,1.5 y=2\nx=3,4 y=5\n")
        (batch,) = bf.stream(tmp_path / name, db_type=db_type, batch_size=2)
        assert batch["x"].tolist() == [[0.5, 1.5], [3, 4]] and batch["y"].tolist() == [2, 5]


@pytest.mark.usefixtures("manuals_format")
@pytest.mark.parametrize(("text", "error"), [("y=1\ny=z\n", "at key 1: .* not a list"), ("y=1\ny=2", "cut short")])
def test_the_manuals_format_names_what_is_damaged(tmp_path, text, error):
    (tmp_path / "a.pairs").write_text(text)
    with pytest.raises(bf.DataError, match=error):
        list(bf.stream(tmp_path / "a.pairs", batch_size=2))
