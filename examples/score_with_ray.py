"""Scores a folder of images on a Ray cluster, and writes a row for each to Parquet files.

    python examples/score_with_ray.py MODEL IMAGES RESULTS

Give absolute paths that every machine sees. The model takes what `image="eval"` gives.
"""

import sys

import ray

import blobflow as bf
from blobflow.ray import Datasource

model, images, results = sys.argv[1:]

source = Datasource(images, image="eval", fields=["image", "label", "_source"], on_error="skip")
scores = ray.data.read_datasource(source).map_batches(bf.Model, fn_constructor_args=(model,), batch_size=32)
scores.write_parquet(results)
for record in source.skipped:
    print(f"skipped {record}: {record.reason}")
