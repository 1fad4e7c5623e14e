"""The target for tars: the walk against `tarfile`'s reading of the archive, and the parser against that of a sample."""

import contextlib
import io
import itertools
import re
import tarfile

import numpy as np

from blobflow.proto.tensors import STRING
from blobflow.readers.formats.tar.samples import TarSampleFormat
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.io.byte_source import LocalFile
from blobflow.runtime.ir.spec import Field
from support.data_sets import npy

from .choices import little, overwrite, overwritten, spoil_bytes, spoil_list
from .files import any_npy, packed, written
from .guards import refusal
from .records import assert_parser_agrees

BLOCK = tarfile.BLOCKSIZE
FIELDS = {
    "cls": Field("cls", np.dtype(np.int32), ()),
    "txt": Field("txt", STRING, ()),
    "x.npy": Field("x.npy", np.dtype(np.float32), (None, None)),
    "jpg": Field("jpg", STRING, ()),
}
_PLAIN_NPY = npy(np.ones((2, 3), np.float32))
_HEADER_FIELDS = {"name": (0, 100), "mode": (100, 8), "size": (124, 12), "type": (156, 1), "magic": (257, 8)}
_HEADER_FIELDS["prefix"] = 345, 155
_PAX = [
    ("path", "z.cls"), ("path", "z.jpg/"), ("path", ""), ("size", "0"), ("size", "513"), ("size", "-1"), ("size", "x"),
    ("size", "9" * 30), ("size", "0" * 19 + "1"), ("mtime", "1.5"), ("GNU.sparse.size", "9"), ("comment", "\n1 a=b"),
]  # fmt: skip


def _contents(rng, extension, i):
    data = {"cls": b"%d\n" % i, "txt": f"é{i}€".encode(), "x.npy": _PLAIN_NPY}.get(extension)
    if data is None:
        return bytes([i + 1]) * rng.choice([0, 1, 512, 700])
    if rng.one_in(12):
        return any_npy(rng) if extension == "x.npy" and rng.one_in(2) else spoil_bytes(rng, data)
    return data


def member(name, data, format, pax=None):
    info = tarfile.TarInfo(name)
    info.size, info.pax_headers = len(data), pax or {}
    return info.tobuf(format) + data + bytes(-len(data) % BLOCK)


def link(name, type, target, format):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = type, target
    return info.tobuf(format)


def with_checksum(header):
    return overwritten(header, 148, b"%06o\0 " % (sum(header[:148]) + 256 + sum(header[156:])))


def _forged(rng, whole):
    """With a header that is wrong or unusual, but has the right checksum."""
    match rng.randrange(6):
        case 0:
            return member("p.cls", b"", tarfile.PAX_FORMAT, dict([rng.choice(_PAX)]))[:-BLOCK] + whole
        case 1:
            return tarfile.TarInfo.create_pax_global_header(dict([rng.choice(_PAX)])) + whole
        case 2:  # a long name or a PAX header's text, if there is one
            return whole[:BLOCK] + overwrite(rng, whole[BLOCK : BLOCK + 40]) + whole[BLOCK + 40 :]
    field = rng.choice([*_HEADER_FIELDS, "size", "type"])
    at, width = _HEADER_FIELDS[field]
    if field == "size":
        size = rng.number(len(whole) - BLOCK)
        new = rng.choice([b"%011o\0" % size, b"%11o " % size, b"\x80" + little(size, 11)[::-1], little(size, 12)[::-1]])
    elif field == "type":
        new = bytes([rng.choice(b"\x0001234567xXgLKSDMV")])
    else:
        new = rng.choice([overwrite(rng, whole[at : at + 12]), b"a/", b".", b"/" * width, b"a.cls/\0", b"n" * width])
    return with_checksum(overwritten(whole[:BLOCK], at, new[:width])) + whole[BLOCK:]


def _samples(data):
    """The keys and files that `tarfile` finds, or None unless it reads up to closing zeros."""
    files = []
    with (
        contextlib.suppress(tarfile.TarError, ValueError, OverflowError),
        tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive,
    ):
        end = 0
        while info := archive.next():
            if not end < archive.offset <= len(data) or info.size < 0:
                return None
            header = data[info.offset_data - BLOCK : info.offset_data]
            if header[345] and header[257:263] != b"ustar\0":  # tarfile takes GNU's times for a part of the name
                return None
            end, (folder, slash, name) = archive.offset, info.name.rpartition("/")
            is_link = info.islnk() or info.issym()
            if (info.isreg() or is_link) and name.find(".") > 0 and not re.match(r"(\./)?__[^/]*__($|/)", info.name):
                key, _, extension = (part.encode(errors="surrogateescape") for part in name.partition("."))
                files.append(((folder + slash).encode(errors="surrogateescape") + key, extension.lower(), info))
        if len(data) > end and not any(data[end:]):
            groups = itertools.groupby(files, lambda file: file[0])
            return [(key, [(name, _contents_of(archive, info)) for _, name, info in group]) for key, group in groups]
    return None


def _contents_of(archive, info):
    """Of a file or of what a link leads to. None for a sparse file, and for a link to no file."""
    with contextlib.suppress(KeyError, RecursionError, tarfile.TarError):
        return None if info.issparse() or not (file := archive.extractfile(info)) else file.read()
    return None


def _files_in(record):
    with refusal():
        return [
            (name.encode(errors="surrogateescape"), data if isinstance(data, bytes) else None)
            for name, data in TarSampleFormat().members(record).items()
        ]


def fuzz_tar(rng, folder):
    format = rng.choice([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
    stem = rng.choice(["", "", "v1.2/", "d" * 90 + "/" + "n" * 60, "é"])
    extensions = rng.sample(list(FIELDS), rng.randint(1, 3))
    names = [(i, extension) for i in range(rng.randint(1, 4)) for extension in extensions]
    members = [member(f"{stem}{i}.{extension}", _contents(rng, extension, i), format) for i, extension in names]
    for at, (i, extension) in enumerate(names):
        if i and rng.one_in(6) and (len(stem) < 90 or format != tarfile.USTAR_FORMAT):
            type, folder_part = rng.choice([(tarfile.LNKTYPE, stem), (tarfile.SYMTYPE, stem.rpartition("/")[2])])
            members[at] = link(f"{stem}{i}.{extension}", type, f"{folder_part}{rng.randrange(i)}.{extension}", format)
    if rng.one_in(8):
        members.insert(rng.randrange(len(members)), member("__meta__/0.txt", b"about", format))
    end = bytes(rng.choice([2, 2, 1, 5]) * BLOCK)
    sound, forging = b"".join(members) + end, rng.one_in(2)
    if forging:
        data = b"".join(rng.several(lambda rng, items: spoil_list(rng, items, _forged), members)) + end
    else:
        data = rng.several(rng.choice([overwrite, spoil_bytes]), sound)
    file, data, whole = packed(rng, data)
    with refusal("a.tar") as refused:
        store = Tar(LocalFile(written(folder / "a.tar", file), "a.tar"), None)
    assert bool(refused) == (data is None)
    if refused:
        return
    bounds = np.stack([store.starts, store.starts + store.sizes], 1).ravel().tolist()
    assert bounds == sorted(bounds) and all(0 <= bound <= len(data) for bound in bounds)
    records, sample_format = [store.value(i) for i in range(len(store))], TarSampleFormat()
    found = [(store.key(i), _files_in(record)) for i, record in enumerate(records)]
    complains = any(files is None or None in dict(files).values() for _, files in found)
    expected = _samples(data)
    assert complains or whole, "a cut gzip must show"
    if expected is not None and not complains:
        assert found == expected, "a sample is lost or misread"
    elif not (complains or forging) and len(data) == len(sound):
        assert [key for key, _ in found] == [key for key, _ in _samples(sound)] or _may_pass(data, sound), (
            "damage must show"
        )
    if data == sound and whole:
        assert not complains
    fields = tuple(FIELDS[extension] for extension in rng.sample(extensions, rng.randint(1, len(extensions))))
    if records:
        assert_parser_agrees(rng, sample_format, fields, records, lambda record: sample_format.read(record, fields))
    if rng.one_in(4):
        assert len(Tar(LocalFile(folder / "a.tar", "a.tar"), 2)) <= 2


def _may_pass(data, sound):
    """Two blocks of zeros close an archive, and another may follow. Long names have no checksum, and headers a sum."""
    blocks = [(data[at : at + BLOCK], sound[at : at + BLOCK]) for at in range(0, len(data), BLOCK)]
    cancels = any(ours != theirs and sum(ours) == sum(theirs) for ours, theirs in blocks)
    return cancels or bytes(2 * BLOCK) in data.rstrip(b"\0") or b"@LongLink" in data or b"@PaxHeader" in data
