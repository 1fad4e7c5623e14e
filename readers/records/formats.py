"""Tells what a store's records mean."""

from blobflow.proto.errors import DataError
from blobflow.readers.records.base import PEEKED, RecordFormat
from blobflow.readers.records.datums import DatumFormat
from blobflow.readers.records.image_files import ImageFileFormat
from blobflow.readers.records.tensor_protos import TensorProtosFormat, decode, is_datum
from blobflow.readers.stores.base import Store
from blobflow.readers.stores.image_folder import ImageFiles


def format_of(store: Store) -> RecordFormat:
    if isinstance(store, ImageFiles):
        return ImageFileFormat(store)
    return DatumFormat() if _holds_datums(store) else TensorProtosFormat()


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
