"""`bf.Net`: a NetDef written from Python calls."""

from blobflow.builder.blob import Blob
from blobflow.builder.net import Net

__all__ = ["Blob", "Net"]
