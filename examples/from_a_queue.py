"""A Python thread produces serialized records, and a net reads them in batches, on the GPU if there is one."""

import threading

import blobflow as bf

OPEN = b"""
op { type: "CreateBlobsQueue"  output: "queue"  arg { name: "capacity"  i: 1024 } }
op { type: "CreateBlobsQueueDB"  input: "queue"  output: "db" }
op { type: "CreateReader"  input: "db"  output: "reader"  arg { name: "batch_size"  i: 64 } }
"""
STEP = b"""
op { type: "Read"  input: "reader"  output: "x" }
op { type: "Softmax"  input: "x"  output: "p" }
"""


def produce(queue) -> None:
    try:
        for i in range(150):
            queue.put(bf.TensorProtos(protos=[{"dims": [3], "float_data": [i, 0, 1]}]).SerializeToString())
    finally:
        queue.close()  # this ends the data


with bf.Workspace(device="auto") as ws:
    ws.run(bf.load_net(OPEN))
    threading.Thread(target=produce, args=[ws.queue("queue")]).start()
    step = bf.load_net(STEP)
    try:
        while True:
            ws.run(step)
            print(ws.fetch("p").shape)
    except bf.EndOfData:
        pass
