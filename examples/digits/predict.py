"""Saves the trained net as a model, loads that, and predicts the held-out digits."""

from pathlib import Path

import blobflow as bf

trained = bf.extract_model(Path(__file__).with_name("train.pbtxt"), "checkpoint", "image", "probabilities")
trained.save("lenet")

model = bf.load("lenet")
right = []
for batch in bf.stream("test.lmdb"):
    guesses = model.run({"image": batch["image"]})["probabilities"].argmax(axis=1)
    right.extend(guesses == batch["label"])
print(f"held-out accuracy: {sum(right) / len(right):.3f}")
