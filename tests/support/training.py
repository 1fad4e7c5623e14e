"""A small training job, whose weights show every record and random number that went into them."""

import numpy as np

import blobflow as bf

WEIGHTS = ("w1", "b1", "w2", "b2")


def classifier(path="db", hidden=8, classes=50, lr=0.01, **reading):
    """An MLP with Dropout, trained by Adam on the records of `support.databases` from a shuffled reader."""
    net = bf.Net("classifier")
    fields = {"image": (np.uint8, (3, 4, 4)), "label": np.int32}
    image, label = net.read(path, fields, **{"batch_size": 8, "shuffle": True, "epochs": 0, **reading})
    x = net.Cast(image, to=np.float32) / 255
    x = net.Relu(net.FC(x, net.param("w1", (hidden, 48)), net.param("b1", hidden)))
    x = net.Dropout(x, ratio=0.25, is_test=0, outputs=["features", "mask"]).features
    scores = net.FC(x, net.param("w2", (classes, hidden)), net.param("b2", classes))
    net.SoftmaxWithLoss(scores, label, outputs=["p", "loss"])
    bf.add_optimizer(net, "loss", "adam", lr, policy="exp", gamma=0.999)
    net.output("loss")
    return net


def weights(ws):
    return {name: ws.fetch(name).tobytes() for name in WEIGHTS}
