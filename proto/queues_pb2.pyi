from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PingRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PingReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ProduceRequest(_message.Message):
    __slots__ = ("open", "entries", "close")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    open: Open
    entries: _containers.RepeatedCompositeFieldContainer[Entry]
    close: Close
    def __init__(self, open: _Optional[_Union[Open, _Mapping]] = ..., entries: _Optional[_Iterable[_Union[Entry, _Mapping]]] = ..., close: _Optional[_Union[Close, _Mapping]] = ...) -> None: ...

class ProduceReply(_message.Message):
    __slots__ = ("accepted", "room", "num_blobs")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    ROOM_FIELD_NUMBER: _ClassVar[int]
    NUM_BLOBS_FIELD_NUMBER: _ClassVar[int]
    accepted: int
    room: int
    num_blobs: int
    def __init__(self, accepted: _Optional[int] = ..., room: _Optional[int] = ..., num_blobs: _Optional[int] = ...) -> None: ...

class Open(_message.Message):
    __slots__ = ("queue", "producer", "resume", "label")
    QUEUE_FIELD_NUMBER: _ClassVar[int]
    PRODUCER_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    queue: str
    producer: str
    resume: bool
    label: str
    def __init__(self, queue: _Optional[str] = ..., producer: _Optional[str] = ..., resume: bool = ..., label: _Optional[str] = ...) -> None: ...

class Close(_message.Message):
    __slots__ = ("error", "leave_open")
    ERROR_FIELD_NUMBER: _ClassVar[int]
    LEAVE_OPEN_FIELD_NUMBER: _ClassVar[int]
    error: str
    leave_open: bool
    def __init__(self, error: _Optional[str] = ..., leave_open: bool = ...) -> None: ...

class Entry(_message.Message):
    __slots__ = ("blobs",)
    BLOBS_FIELD_NUMBER: _ClassVar[int]
    blobs: _containers.RepeatedCompositeFieldContainer[Blob]
    def __init__(self, blobs: _Optional[_Iterable[_Union[Blob, _Mapping]]] = ...) -> None: ...

class Blob(_message.Message):
    __slots__ = ("type", "dims", "lengths", "lod", "data")
    class Type(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BYTES: _ClassVar[Blob.Type]
        FLOAT: _ClassVar[Blob.Type]
        INT32: _ClassVar[Blob.Type]
        STRING: _ClassVar[Blob.Type]
        BOOL: _ClassVar[Blob.Type]
        UINT8: _ClassVar[Blob.Type]
        INT8: _ClassVar[Blob.Type]
        UINT16: _ClassVar[Blob.Type]
        INT16: _ClassVar[Blob.Type]
        INT64: _ClassVar[Blob.Type]
        FLOAT16: _ClassVar[Blob.Type]
        DOUBLE: _ClassVar[Blob.Type]
    BYTES: Blob.Type
    FLOAT: Blob.Type
    INT32: Blob.Type
    STRING: Blob.Type
    BOOL: Blob.Type
    UINT8: Blob.Type
    INT8: Blob.Type
    UINT16: Blob.Type
    INT16: Blob.Type
    INT64: Blob.Type
    FLOAT16: Blob.Type
    DOUBLE: Blob.Type
    class Offsets(_message.Message):
        __slots__ = ("offsets",)
        OFFSETS_FIELD_NUMBER: _ClassVar[int]
        offsets: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, offsets: _Optional[_Iterable[int]] = ...) -> None: ...
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    LOD_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    type: Blob.Type
    dims: _containers.RepeatedScalarFieldContainer[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    lod: _containers.RepeatedCompositeFieldContainer[Blob.Offsets]
    data: bytes
    def __init__(self, type: _Optional[_Union[Blob.Type, str]] = ..., dims: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., lod: _Optional[_Iterable[_Union[Blob.Offsets, _Mapping]]] = ..., data: _Optional[bytes] = ...) -> None: ...
