"""Recognises a file by its first bytes and its name.

This is how the type of a data set is chosen, and how an error says what a file is when it is not what was expected.
"""

import codecs
import contextlib
import os
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from blobflow.proto.errors import Error
from blobflow.proto.files import PathLike
from blobflow.proto.wire import leading_fields

E = TypeVar("E", bound=Error)
Signature: TypeAlias = bytes | Callable[[bytes], bool]  # a regular expression or a test for a file's first bytes

HEAD_BYTES = 1 << 12  # of a file, which are enough to recognise it
GZIP_MAGIC = b"\x1f\x8b\x08"
# Text has none of these. The tag of an operator or a step is one, so a binary net or plan that does anything has some.
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1f]")
WHAT_IS_READ = (
    "blobflow reads Caffe2's nets and models, Paddle's and ONNX's models, and data sets as image folders, TFRecord, "
    "tar, Parquet, Arrow, CSV, JSON Lines, COCO, HDF5, .npy, .npz, LMDB, LevelDB or minidb"
)
_SHORTEST_TEXT = 8  # fewer bytes may be printable by chance
_SHARD_NUMBER = re.compile(r"-\d+(-of-\d+)?$")


@dataclass(frozen=True)
class FileType:
    description: str  # completes "it looks like"
    signature: Signature | None = None
    suffixes: str = ""  # in lower case, with spaces between them
    advice: str = ""  # for someone who gave such a file in the wrong place
    db_type: str = ""  # of a data set that blobflow reads
    is_foreign: bool = True  # no part of blobflow reads it
    is_text: bool = False  # text has no magic number, so its signature is only a hint

    def starts(self, head: bytes) -> bool:
        if isinstance(self.signature, bytes):
            return bool(re.match(self.signature, head, re.DOTALL))
        return bool(self.signature and self.signature(head))


def _is_tfrecord(head: bytes) -> bool:
    """Checks the CRC-32C of the first record's length, in Python, so that other files need not import Numba."""
    crc = 0xFFFFFFFF
    for octet in head[:8]:
        crc ^= octet
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    return head[8:12] == ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")


def _is_minidb(head: bytes) -> bool:
    """A minidb has no magic number. It starts with the lengths of a key and a value, and keys are usually text."""
    key_size, value_size = (int.from_bytes(head[at : at + 4], "little", signed=True) for at in (0, 4))
    key = head[8 : 8 + key_size]
    return 0 < key_size < HEAD_BYTES and value_size > 0 and _is_text(key)


def _is_text(data: bytes) -> bool:
    """Whether these bytes are UTF-8 text, which may stop inside a character."""
    try:
        return bool(codecs.getincrementaldecoder("utf-8")().decode(data)) and not CONTROL_BYTE.search(data)
    except UnicodeDecodeError:
        return False


def _text(pattern: bytes) -> Callable[[bytes], bool]:
    """A signature for a text format, which is searched for. It also finds text that was saved as UTF-16."""

    def test(head: bytes) -> bool:
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            head = head.decode("utf-16", "ignore").encode()
        return not CONTROL_BYTE.search(head) and bool(re.search(pattern, head.removeprefix(codecs.BOM_UTF8), re.M))

    return test


def _is_net(head: bytes) -> bool:
    """Whether a file starts as a net or plan does: in binary, with an optional name and then an operator or a net."""
    fields = leading_fields(head) if head.startswith((b"\n", b"\x12")) else {}
    name, first = fields.pop(1, b""), fields.get(2)
    if first and next(iter(fields)) == 2 and name is not None and not CONTROL_BYTE.search(name):
        return first[0] in b"\n\x12\x1a\x22" and not _is_caffe_model(head)
    return _text(
        rb"\b(op|operators|var|networks?|execution_steps?)\s*(:?\s*\{|:\s*[\[<])"
        rb'|\A(\s|#.*+)*+(name\s*:\s*"|external_(in|out)put\s*:|\Z(?<=[\s\S]{%d}))' % (HEAD_BYTES // 2)  # or comments
    )(head)


def _is_caffe_model(head: bytes) -> bool:
    """Whether a file starts with a Caffe layer, which would parse as a net's operator (field 2) or var (100)."""
    fields = leading_fields(head) if head.startswith((b"\n", b"\x12", b"\x1a", b"\xa2\x06")) else {}
    old_layer, layer = (leading_fields(fields.get(number) or b"") for number in (2, 100))
    return bool(old_layer.get(4) and old_layer.get(5, b"") is None or layer.get(1) and layer.get(2))


def data_set_type(
    db_type: str, description: str, signature: Signature | None, suffixes: str, is_text: bool = False
) -> FileType:
    """Returns the FileType of a data set that blobflow reads. Without a signature, it is recognised by its suffix."""
    advice = "bf.stream reads a data set, and blobflow db info describes one"
    return FileType(description, signature, suffixes, advice, db_type, is_foreign=False, is_text=is_text)


_SIZE = rb"[\x80-\xff]{0,4}[\x00-\x7f]"  # of a protobuf field
_ZIP, _PICKLE = rb"PK\x03\x04", rb"\x80[\x02-\x05][\x95\x8a(\]}cX]"
_AS_COLUMNS = "load it with pandas, and give bf.stream the DataFrame"
_AS_ARRAYS = "load its arrays yourself, and give bf.stream a dict of them"
_IN_A_TAR = "to stream the bytes of such files, put them in a tar"
_UNPACK = "unpack it first"

# An LMDB's magic number follows a page header of either size.
LMDB = data_set_type("lmdb", "an LMDB", rb"(.{16}|.{24})\xde\xc0\xef\xbe", ".lmdb .mdb")
NPY = data_set_type("npy", "a .npy file", rb"\x93NUMPY", ".npy")
TFRECORD = data_set_type("tfrecord", "a TFRecord file", _is_tfrecord, ".tfrecord .tfrecords .tfrec")
TAR = data_set_type("tar", "a tar archive", rb".{257}ustar[\0 ]", ".tar .tgz")
NPZ = data_set_type("npz", "a .npz file", _ZIP + rb".{26}[^\0]*?\.npy", ".npz")
MINIDB = data_set_type("minidb", "a minidb", _is_minidb, ".minidb")
# A tensor starts with its dims or its data type. A Paddle program starts with a block whose parent is -1.
PROTODB = data_set_type("protodb", "a protodb", rb"\n" + _SIZE + rb"(?!\x08\0\x10\xff)[\x08\x10]", ".protodb")
NET = FileType(
    "a net",
    _is_net,
    ".pbtxt .prototxt .textproto .txtpb _net.pb",
    "bf.load_net opens a net, and blobflow run runs one",
    is_foreign=False,
)
PADDLE_PROGRAM = FileType(
    "a Paddle program",
    rb"\n" + _SIZE + rb"\x08\0\x10\xff{9}\x01",
    ".pdmodel",
    "bf.load opens a model",
    is_foreign=False,
)
ONNX = FileType(
    "an ONNX model", rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]", ".onnx", "bf.load opens it", is_foreign=False
)
ZIP = FileType("a zip archive", _ZIP, ".zip", _UNPACK)
ZSTD = FileType("a file compressed with zstd", rb"\x28\xb5\x2f\xfd", ".zst", _UNPACK)
PARQUET = data_set_type("parquet", "a Parquet table", rb"PAR[1E][\x00-\x1f]", ".parquet .pq")
ARROW = data_set_type("arrow", "an Arrow table", rb"ARROW1|FEA1|\xff{4}...\0\x10\0\0\0", ".arrow .arrows .feather")
HDF5 = data_set_type("hdf5", "an HDF5 file", rb"\x89HDF\r\n", ".h5 .hdf5")
CSV = data_set_type("csv", "a CSV table", None, ".csv .tsv", is_text=True)
JSON_LINES = data_set_type("jsonl", "JSON Lines", _text(rb"\A\s*\{.*\}[ \t\r]*\n\s*\{"), ".jsonl .ndjson", is_text=True)
JSON_ARRAY = data_set_type("json", "a JSON array of objects", _text(rb"\A\s*\[\s*\{"), "", is_text=True)
COCO = data_set_type(
    "coco",
    "COCO's JSON",
    _text(rb'\A\s*\{(\s*"info"\s*:\s*\{|[\s\S]*"(images|annotations|categories|licenses)"\s*:\s*\[\s*[{\]])'),
    "",
    is_text=True,
)
JSON = FileType(
    "JSON of an unknown layout",
    _text(rb'\A\s*(\{\s*["}]|\[\s*[\[\]{"\d-])'),
    ".json",
    'if it has an object on each line, or is in COCO\'s format, set db_type to "jsonl" or "coco"',
    is_text=True,
)
# What a download leaves in a file's place.
_PLACEHOLDERS = (
    FileType(
        "a Git LFS pointer", rb"version https://git-lfs", advice="fetch the file that it stands for with git lfs pull"
    ),
    FileType(
        "an HTML page",
        _text(rb"(?i)\A\s*(<\?xml[^>]*>\s*)?<(!doctype html|html|head|body)\b"),
        ".html .htm",
        "if it was downloaded, the server sent a page in the file's place: download it again",
    ),
    FileType("XML", _text(rb"\A\s*<(\?xml|Error>)"), ".xml"),
)
PLAIN_TEXT = FileType("plain text")

# The first signature that fits decides. Among foreign types, a later one wins if it also has the file's suffix.
_TYPES: tuple[FileType, ...] = (
    LMDB,
    TFRECORD,
    TAR,
    NPY,
    NPZ,
    MINIDB,
    PROTODB,
    PARQUET,
    ARROW,
    HDF5,
    CSV,
    *_PLACEHOLDERS,
    JSON_LINES,
    JSON_ARRAY,
    COCO,
    JSON,
    # Nets and models.
    FileType("a net of Caffe, the predecessor of Caffe2", _text(rb"^[ \t]*layers?\s*:?\s*\{")),
    FileType("a TensorFlow graph", _text(rb"^[ \t]*node\s*\{")),
    NET,
    PADDLE_PROGRAM,
    FileType(
        "the weights of a Paddle model",
        None,
        ".pdiparams",
        "bf.load opens them with the .pdmodel of the same name",
        is_foreign=False,
    ),
    FileType("a Caffe model", _is_caffe_model, ".caffemodel .solverstate"),
    FileType("a TensorFlow graph", rb"\n" + _SIZE + rb"\n" + _SIZE + rb"[ -~]+\x12[\x01-\x40][A-Z_]"),
    FileType("a TensorFlow SavedModel", rb"\x08\x01\x12" + _SIZE + rb"\n", "saved_model.pb"),
    ONNX,
    FileType("a TensorFlow Lite model", rb".\0\0\0TFL3", ".tflite"),
    FileType("a GGUF model", rb"GGUF.\0", ".gguf"),
    FileType("a safetensors file", rb'.{4}\0{4}\{\s*"', ".safetensors"),
    FileType("a PyTorch file", _ZIP + rb".{26}[^\0]*?/(data\.pkl|data/\d|\.data/|version)|\x80\x02\x8a\nl\xfc\x9c"),
    ZIP,
    FileType("a Python pickle", _PICKLE, ".pkl .pickle .joblib"),
    FileType("a PyTorch file", _ZIP + b"|" + _PICKLE, ".pt .pth"),
    FileType("a Keras model", _ZIP, ".keras"),
    FileType(
        "the parameters of a Paddle model in training",
        _PICKLE,
        ".pdparams .pdopt",
        "export the model with paddle.jit.save",
    ),
    # Tables and arrays.
    FileType("a spreadsheet", _ZIP, ".xlsx .xls .ods", _AS_COLUMNS),
    FileType("an SQLite database", rb"SQLite format 3\0", ".sqlite .sqlite3", _AS_COLUMNS),
    FileType("an Avro file", rb"Obj\x01", ".avro", _AS_ARRAYS),
    FileType("a MATLAB file", rb"MATLAB \d", ".mat", _AS_ARRAYS),
    FileType("a NetCDF file", rb"CDF[\x01\x02\x05]", ".nc", _AS_ARRAYS),
    FileType("an IDX array (MNIST's format)", rb"\0\0[\x08-\x0e][\x01-\x04]\0", "-ubyte", _AS_ARRAYS),
    FileType("an MXNet RecordIO file", rb"\n#\xd7\xce", ".rec"),
    FileType("YAML", None, ".yaml .yml"),
    FileType("Python code", None, ".py"),
    # Media.
    FileType(
        "an image",
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|BM.{4}\0{4}|II[*+]\0|MM\0[*+]|RIFF.{4}WEBP|\0\0\0\x0cjP  |\0\0\0.ftypavi",
        advice="bf.stream reads image files whose names end in .jpg, .png or the like",
        is_foreign=False,
    ),
    FileType("a HEIC image", rb"\0\0\0.ftyp(hei|mif1)", ".heic .heif"),
    FileType("a DICOM image", rb".{128}DICM", ".dcm"),
    FileType("a NIfTI image", rb"\x5c\x01\0\0.{340}n[i+]1\0", ".nii", _AS_ARRAYS),
    FileType("a PDF document", rb"%PDF-", ".pdf"),
    FileType("WAV audio", rb"(RIFF|RF64).{4}WAVE", ".wav", _IN_A_TAR),
    FileType("FLAC audio", rb"fLaC", ".flac", _IN_A_TAR),
    FileType("MP3 audio", rb"ID3[\x02-\x04]", ".mp3", _IN_A_TAR),
    FileType("Ogg audio or video", rb"OggS\0", ".ogg .opus", _IN_A_TAR),
    FileType("MP4 video or audio", rb"\0\0\0.ftyp", ".mp4 .m4a .mov", _IN_A_TAR),
    FileType("AVI video", rb"RIFF.{4}AVI ", ".avi", _IN_A_TAR),
    FileType("Matroska or WebM video", rb"\x1a\x45\xdf\xa3", ".mkv .webm", _IN_A_TAR),
    # Compression other than gzip and zlib.
    FileType("a file compressed with bzip2", rb"BZh[1-9]1AY", ".bz2", _UNPACK),
    FileType("a file compressed with xz", rb"\xfd7zXZ\0", ".xz", _UNPACK),
    ZSTD,
    FileType("a file compressed with LZ4", rb"\x04\x22\x4d\x18", ".lz4", _UNPACK),
    FileType("a 7z archive", rb"7z\xbc\xaf", ".7z", _UNPACK),
    FileType("a RAR archive", rb"Rar!\x1a", ".rar", _UNPACK),
)
_BY_SUFFIX = {suffix: file_type for file_type in _TYPES for suffix in file_type.suffixes.split()}
_SUFFIXES = tuple(_BY_SUFFIX)


def by_suffix(name: str) -> FileType | None:
    """The type that a file's name claims. A shard's number and ".gz" may follow the suffix."""
    name = _SHARD_NUMBER.sub("", name.lower().removesuffix(".gz"))
    return next(_BY_SUFFIX[s] for s in _SUFFIXES if name.endswith(s)) if name.endswith(_SUFFIXES) else None


def by_signature(name: str, head: bytes) -> FileType | None:
    """The type that a file's first bytes show. Its name only chooses among types that start alike."""
    named = by_suffix(name)
    if ZSTD.starts(head) and (packed := by_suffix(name.lower().removesuffix(".zst"))) in (CSV, JSON_LINES, JSON):
        return JSON_LINES if packed is JSON else packed
    types = (TFRECORD,) if head.startswith(GZIP_MAGIC) else _TYPES  # only a record's length can start like gzip
    if named in (CSV, JSON_LINES) and not CONTROL_BYTE.search(head):  # its cells may hold any other text
        types = (*_PLACEHOLDERS, JSON_ARRAY, *([JSON_LINES, JSON] if named is CSV else []))
    found = next((file_type for file_type in types if file_type.starts(head)), None)
    if found:
        return named if named and named.is_foreign and found.is_foreign and named.starts(head) else found
    if (compression := compression_of(head)) is None:
        return None
    unpacker = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which takes either header
    try:
        contents = unpacker.decompress(head, HEAD_BYTES)
    except zlib.error:  # the store says that the compression is damaged
        return TFRECORD if compression == "gzip" and not named else None
    if unpacker.eof and not contents:  # a job's empty shard
        return named if named in (CSV, JSON_LINES) else TFRECORD
    if TFRECORD.starts(contents):
        return TFRECORD
    if compression == "zlib" or compression_of(contents):
        return None
    inner = looks_like(name, contents)
    if inner is None or inner in (TAR, TFRECORD) or (compression == "gzip" and inner in (CSV, JSON_LINES)):
        return inner
    if inner is JSON and contents.lstrip().startswith(b'{"') and len(contents) == HEAD_BYTES and b"\n" not in contents:
        return JSON_LINES  # whose first line is long
    return FileType(f"{inner.description} inside gzip", advice=inner.advice if inner.is_foreign else _UNPACK)


def looks_like(name: str, head: bytes) -> FileType | None:
    """The type of a file by its first bytes, or else by its name. None if neither tells."""
    found, named = by_signature(name, head), by_suffix(name)
    if found and not (found is NET and named and named.is_foreign):  # Python code or YAML may resemble a net
        return found
    may_be_text = named and (named.is_foreign or named.is_text or named is NET)
    return PLAIN_TEXT if not may_be_text and len(head) >= _SHORTEST_TEXT and _is_text(head) else named


def compression_of(head: bytes) -> str | None:
    """Returns "gzip" or "zlib" for a file that starts with the header of one."""
    if head.startswith(GZIP_MAGIC):
        return "gzip"
    # Two bytes fit by chance too often, so what could be the 64-bit length of a TFRecord's first record is excluded.
    is_header = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0 and not head[1] & 0x20
    return "zlib" if is_header and head[4:8] != bytes(4) else None


def head_of(path: PathLike) -> bytes:
    """The first bytes of a regular file. They are empty for anything else, and whoever opens it says why."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):  # opening a pipe would wait
            with open(path, "rb", buffering=0) as file:
                return file.read(HEAD_BYTES)
    return b""


def wrong_type(error: type[E], name: object, found: FileType | None, expected: str) -> E:
    """The error for a file that is `found` where `expected`, such as "a model", is needed."""
    if found is None:
        return error(f"{name} is of no format that blobflow knows", WHAT_IS_READ)
    if not found.is_foreign:
        return error(f"{name} is not {expected}: it looks like {found.description}", found.advice)
    hint = f"{found.advice}. {WHAT_IS_READ}" if found.advice else WHAT_IS_READ
    if (named := by_suffix(str(name))) and not named.is_foreign:
        return error(f"{name} is not {named.description}: it looks like {found.description}", hint)
    return error(f"{name} looks like {found.description}, which blobflow does not read", hint)
