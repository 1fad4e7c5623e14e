"""Writes the image operators of a stream, and translates torchvision's and timm's transforms into them.

translation.py walks a transform, and looks up each step's rule (rules.py) by its exact type. A rule calls an
`ImageWriter` (image_writer.py), which also moves the image's mask and boxes. Steps without a rule run in a `Map`
(python_steps.py). Nothing here imports PyTorch until a transform needs it.
"""
