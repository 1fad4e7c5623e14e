"""Tells what a store's records mean."""

from blobflow.proto.errors import DataError
from blobflow.readers.records.base import PEEKED, RecordFormat
from blobflow.readers.records.datums import DatumFormat
from blobflow.readers.records.examples import ExampleFormat
from blobflow.readers.records.image_files import ImageFileFormat
from blobflow.readers.records.notes import description_of, has_checksums
from blobflow.readers.records.python_samples import PythonSampleFormat
from blobflow.readers.records.rows import RowFormat
from blobflow.readers.records.tar_samples import TarSampleFormat
from blobflow.readers.records.tensor_protos import TensorProtosFormat, decode, is_datum
from blobflow.readers.stores.arrays import Arrays
from blobflow.readers.stores.base import Store
from blobflow.readers.stores.image_folder import ImageFiles
from blobflow.readers.stores.mapped import Joined
from blobflow.readers.stores.objects import Objects
from blobflow.readers.stores.tar import Tar
from blobflow.readers.stores.tfrecord import TFRecord


def format_of(store: Store) -> RecordFormat:
    parts = store.parts if isinstance(store, Joined) else [store]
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
            return TarSampleFormat()
    return DatumFormat() if _holds_datums(store) else TensorProtosFormat(description_of(parts), has_checksums(store))


def _holds_datums(store: Store) -> bool:
    """The first record that is a TensorProtos or a Datum decides."""
    for i in range(min(len(store), PEEKED)):
        record = store.value(i)
        try:
            decode(record)
        except DataError:
            if is_datum(record):
                return True
        else:
            break
    return False
