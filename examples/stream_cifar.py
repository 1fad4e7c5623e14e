"""Streams FOLDER/train.lmdb through cifar.pbtxt, and times the start-up apart from the steady rate.

    python examples/stream_cifar.py FOLDER [SECONDS]

The batches go to the GPU if there is one.
"""

import sys
import time
from pathlib import Path


def main(folder, seconds="2"):
    start = time.perf_counter()
    import blobflow as bf  # imported here, so that the start-up time includes it

    with bf.stream(Path(__file__).with_name("cifar.pbtxt"), device="auto", root=folder) as stream:
        batches = iter(stream)
        first = next(batches)
        start_up = time.perf_counter() - start
        device = getattr(first["x"], "device", "cpu")
        shapes = ", ".join(f"{name} {value.dtype} {value.shape}" for name, value in first.items())
        print(f"batches:  {shapes}, shuffled, on {device}")
        print(f"start-up: {start_up:.2f} s to the first batch (the first run compiles kernels; later runs reuse them)")

        # The first epoch also verifies checksums and fills the page cache, so it is left out of the rate.
        epoch_size = len(first["label"]) + sum(len(batch["label"]) for batch in batches)

        start, records = time.perf_counter(), 0
        while not records or time.perf_counter() - start < float(seconds):
            for batch in stream:  # each loop is an epoch, with a new shuffle
                records += len(batch["label"])
        batch["x"][-1].tolist()  # on a GPU, this waits for the last batch
        rate = records / (time.perf_counter() - start)
    print(f"steady:   {rate:,.0f} records/s, in epochs of {epoch_size:,} records ({records:,} read)")


if __name__ == "__main__":
    main(*sys.argv[1:])
