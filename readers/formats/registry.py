"""Tells what a store's records mean."""

from collections import Counter

from blobflow.proto import CaffeDatum
from blobflow.proto.errors import DataError
from blobflow.readers.formats.caffe2.datums import DatumFormat
from blobflow.readers.formats.caffe2.description import description_of, has_checksums
from blobflow.readers.formats.caffe2.tensor_protos import TensorProtosFormat, has_tensors, holds_messages
from blobflow.readers.formats.databases.entry_columns import EntryColumns
from blobflow.readers.formats.databases.recognising import appearance
from blobflow.readers.formats.databases.whole_values import WholeValueFormat
from blobflow.readers.formats.images.image_files import ImageFileFormat
from blobflow.readers.formats.images.image_folder import ImageFiles
from blobflow.readers.formats.numpy.arrays import Arrays
from blobflow.readers.formats.numpy.rows import RowFormat
from blobflow.readers.formats.objects.python_samples import PythonSampleFormat
from blobflow.readers.formats.objects.store import Objects
from blobflow.readers.formats.parsing.base import PEEKED, RAW_HINT, RecordFormat
from blobflow.readers.formats.tar.samples import TarSampleFormat
from blobflow.readers.formats.tar.store import Tar
from blobflow.readers.formats.tfrecord.examples import ExampleFormat
from blobflow.readers.formats.tfrecord.store import TFRecord, payload_of
from blobflow.readers.io.store import Store


class UnknownRecords(DataError):
    """A database is sound, but its records are of no format that blobflow decodes."""


def format_of(store: Store) -> RecordFormat:
    """Raises UnknownRecords."""
    parts = store.shards()
    match parts[0]:
        case ImageFiles() as files:
            return ImageFileFormat(files)
        case Objects() as objects:
            return PythonSampleFormat(objects)
        case Arrays():
            return RowFormat([part for part in parts if isinstance(part, Arrays)])
        case TFRecord():
            return ExampleFormat()
        case Tar():
            return TarSampleFormat(store)
        case EntryColumns() as view:
            framing = view.base.shards()[0]
            unwrap = (
                payload_of if isinstance(framing, TFRecord) else _sound_sample if isinstance(framing, Tar) else None
            )
            return WholeValueFormat(view, unwrap)
    message, written = holds_messages(store), has_checksums(store)
    if message is CaffeDatum:
        return DatumFormat()
    if message is None and not written:
        _refuse_foreign_records(store)
    return TensorProtosFormat(description_of(parts), written)


def _sound_sample(record: bytes) -> bytes:
    TarSampleFormat().members(record)
    return record


def _refuse_foreign_records(store: Store) -> None:
    """For a store whose first records cannot be decoded. If any may be a faulty TensorProtos, the parser says how."""
    ids = sorted({*range(min(len(store), 4 * PEEKED)), *store.sample().tolist()})
    kinds = Counter[str]()
    for i in ids:
        value = store.value(i)
        if not (kind := appearance(value)) and has_tensors(value):
            return
        kinds[kind or ""] += 1
    if ids:
        known = " or ".join(kind for kind, _ in kinds.most_common(3) if kind)
        raise UnknownRecords(
            f"{store.source(0)}: the record is not a TensorProtos or a Caffe Datum, and neither are the others. "
            + (f"They look like {known}" if known else f"It starts with {store.value(0)[:16]!r}"),
            RAW_HINT,
        )
