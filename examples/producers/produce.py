"""One of several producers for net.pbtxt. They and the command may start in any order:

python produce.py unix:feed.sock 0 2 &
python produce.py unix:feed.sock 1 2 &
blobflow run net.pbtxt --listen unix:feed.sock --producers 2 -o brightness.csv
"""

import sys

import numpy as np

import blobflow as bf

RECORDS, RECORDS_PER_ENTRY = 2000, 100


def record(number: int) -> bytes:
    image = np.full((3, 32, 32), number % 256, np.uint8)
    fields = [
        bf.TensorProto(data_type="BYTE", dims=image.shape, byte_data=image.tobytes()),
        bf.TensorProto(data_type="INT32", int32_data=[number]),
    ]
    return bf.TensorProtos(protos=fields).SerializeToString()


def main(address: str, index: str = "0", producers: str = "1") -> None:
    share = range(int(index), RECORDS, int(producers))
    # The end of the block tells the net that this share is complete. After an exception, the net gets an error instead.
    with bf.connect(address).queue("queue") as queue:
        for start in range(0, len(share), RECORDS_PER_ENTRY):
            queue.put([record(number) for number in share[start : start + RECORDS_PER_ENTRY]])


if __name__ == "__main__":
    main(*sys.argv[1:])
