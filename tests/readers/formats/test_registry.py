"""A format is a store, a record format and one entry in the registry."""

import numpy as np
from click.testing import CliRunner

import blobflow as bf
from blobflow.proto.file_types import FileType
from blobflow.readers.formats import registry
from blobflow.readers.formats.parsing.base import Parse, Parser
from blobflow.readers.formats.parsing.named import NamedFormat
from blobflow.readers.io.mapped_file import MappedFile
from blobflow.tools import cli

MAGIC = b"INTS"


class IntFile(MappedFile):
    """After the magic number, each record is an int32."""

    def scan(self, limit):
        starts = np.arange(len(MAGIC), len(self.data), 4)[:limit]
        return [starts, np.full(len(starts), 4)]

    def key(self, i):
        return b"%d" % i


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
    monkeypatch.setattr(registry, "_FORMATS", (*registry._FORMATS, entry))
    monkeypatch.setitem(registry.FORMATS, "ints", entry)
    for shard, numbers in enumerate(np.arange(10, dtype=np.int32).reshape(2, 5)):
        (tmp_path / f"part{shard}").write_bytes(MAGIC + numbers.tobytes())

    batches = [batch["number"].tolist() for batch in bf.stream(tmp_path / "part*", batch_size=4)]
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    output = CliRunner().invoke(cli.command, ["db", "info", str(tmp_path / "part*")]).output
    assert "ints" in output and 'name: "number"' in output
