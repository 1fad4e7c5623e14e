"""The interpreter ends promptly, silently and with its own status, whatever blobflow's threads are doing."""

import signal
import time

import pytest

from support.data_sets import saved
from support.databases import write
from support.images import encoded, picture
from support.processes import started

BUSY = """
import sys, threading, time
import numpy as np
import blobflow as bf
from support.consumers import dequeue

stuck = threading.Semaphore(0)

def slow(sample, rng):
    if threading.current_thread().name.startswith("blobflow") and sample["label"] > 99:
        stuck.release()
        time.sleep(9999)
    return sample

loops = [
    iter(bf.stream(sys.argv[1] + "/db.lmdb", epochs=0, prefetch=9999)),
    iter(bf.stream(sys.argv[1] + "/photos", image="train", size=224, batch_size=8, epochs=0, prefetch=200)),
    iter(bf.stream({"label": np.arange(9999)}, map=slow, batch_size=50, prefetch=9, threads=2)),
]
full = dequeue(1, 0.0)
full.queue.fill(iter(int, 1))
for loop in loops:
    next(loop)
stuck.acquire()
"""
INTERRUPTED = """
try:
    print("busy", flush=True)
    list(loops[2])
except KeyboardInterrupt:
    sys.exit(130)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exit")
    write(folder / "db.lmdb", 300)
    for i in range(8):
        saved(
            folder / "photos" / f"{i}.{'png' if i % 2 else 'jpg'}",
            encoded(picture(i, 400, 400), "PNG" if i % 2 else "JPEG"),
        )
    return folder


def test_with_streams_open_a_producer_blocked_and_a_map_stuck(folder):
    with started(BUSY + "print('busy'); sys.exit(7)", folder) as process:
        assert (*process.communicate(), process.returncode) == ("busy\n", "", 7)


def test_ctrl_c_while_it_waits_for_a_stuck_map(folder):
    with started(BUSY + INTERRUPTED, folder) as process:
        assert process.stdout.readline() == "busy\n"
        time.sleep(0.2)
        process.send_signal(signal.SIGINT)
        assert (*process.communicate(), process.returncode) == ("", "", 130)
