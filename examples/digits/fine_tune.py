"""Gives the saved LeNet a new last layer, and trains only that to tell odd digits from even ones."""

import numpy as np

import blobflow as bf

net = bf.Net("odd_or_even")
image, digit = net.read("train.lmdb", ["image", "digit"], batch_size=32, shuffle=True, epochs=0)
odd = net.Gather(np.arange(10, dtype=np.int32) % 2, digit)
features = net.add_model(bf.load("lenet"), image, until="features")  # its weights stay as they are
scores = net.FC(features, net.param("w", (2, 96)), net.param("b", (2,)))
probabilities, loss = net.SoftmaxWithLoss(scores, odd)
bf.add_optimizer(net, loss, "adam", lr=0.01)

with bf.Workspace(device="auto") as ws:
    ws.run(net.init)
    ws.run(net, iterations=400, fetch=[loss])
    model = bf.extract_model(net, ws, image, probabilities)

right = []
for batch in bf.stream("test.lmdb"):
    guesses = model.run({image: batch["image"]})[probabilities].argmax(axis=1)
    right.extend(guesses == batch["label"] % 2)
print(f"held-out accuracy: {sum(right) / len(right):.3f}")
