"""Lists where an LMDB's values lie in its file. Run as a script: `lmdb_scan.py DATA_FILE LIMIT`.

It has a process of its own for two reasons. LMDB trusts its file, and dies on a cut or damaged one. And the
`lmdb` package refuses to open a database that the user's program already has open. It imports nothing of
blobflow's, to start quickly.

Standard output gets the record count (int64), then offsets (int64), sizes (uint32), the end of each key
(int64), and the keys.
"""

import ctypes
import itertools
import mmap
import os
import sys
from array import array
from collections.abc import Callable

import lmdb

REFUSED = 3  # the exit status when the cause is on standard error


def address_getter() -> Callable[[memoryview], int]:
    """ctypes gives the address of writable buffers only, so this asks the buffer protocol."""
    get, release = ctypes.pythonapi.PyObject_GetBuffer, ctypes.pythonapi.PyBuffer_Release
    get.argtypes, release.argtypes = (ctypes.py_object, ctypes.c_void_p, ctypes.c_int), (ctypes.c_void_p,)
    view = (ctypes.c_size_t * 16)()  # a Py_buffer, whose first member is the address
    pointer = ctypes.addressof(view)

    def address_of(buffer: memoryview) -> int:
        get(buffer, pointer, 0)
        address: int = view[0]
        release(pointer)
        return address

    return address_of


def map_address(path: str, key_address: int, page_size: int) -> int:
    """Where LMDB mapped the file. A key lies in a page that starts with its own number."""
    step = min(mmap.PAGESIZE, page_size)
    with open(path, "rb") as file:
        for page in range(key_address - key_address % step, key_address - page_size, -step):
            offset = ctypes.c_uint64.from_address(page).value * page_size
            if 0 < offset < os.path.getsize(path):
                file.seek(offset)
                if file.read(key_address - page + 1) == ctypes.string_at(page, key_address - page + 1):
                    return page - offset
    raise lmdb.Error("its pages are not numbered in order")


def scan(path: str, limit: int | None) -> "list[array[int] | bytearray]":
    size = os.path.getsize(path)
    env = lmdb.open(path, subdir=False, readonly=True, lock=False, create=False)
    page_size, entries = env.stat()["psize"], env.stat()["entries"]
    # A sound file may lack free pages at its end, so a short one is walked in full to see what it has lost.
    if size < (env.info()["last_pgno"] + 1) * page_size:
        print(f"it is cut short: it has {size} of {(env.info()['last_pgno'] + 1) * page_size} bytes", file=sys.stderr)
        limit = None
        if size % page_size:
            sys.exit(REFUSED)
    starts, sizes, key_ends, keys = array("q"), array("I"), array("q"), bytearray()
    address_of = address_getter()
    with env.begin(buffers=True) as transaction:
        cursor = transaction.cursor()
        base = map_address(path, address_of(cursor.key()), page_size) if cursor.first() else 0
        for key, value in itertools.islice(cursor, entries + 1 if limit is None else limit):
            start = address_of(value) - base if value else 0
            if not 0 <= start <= size - len(value):
                raise lmdb.Error(f"the value at key {bytes(key)!r} lies outside the file")
            keys += key
            key_ends.append(len(keys))
            starts.append(start)
            sizes.append(len(value))
    if len(starts) != (entries if limit is None else min(limit, entries)):
        raise lmdb.Error(f"it should hold {entries} records, but {len(starts)} were found")
    return [array("q", [len(starts)]), starts, sizes, key_ends, keys]


if __name__ == "__main__":
    try:
        sys.stdout.buffer.writelines(scan(sys.argv[1], int(sys.argv[2]) or None))
    except (lmdb.Error, OSError) as error:
        print(
            f"it is damaged, cut short or not an LMDB: {str(error).removeprefix(f'{sys.argv[1]}: ')}", file=sys.stderr
        )
        sys.exit(REFUSED)
