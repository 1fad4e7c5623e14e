"""Finds the objects in a folder of photos, with a model that PaddleDetection has exported.

    python examples/detect_objects.py MODEL PHOTOS boxes.jsonl [PICTURE]

MODEL is the export's folder, whose infer_cfg.yml says how to prepare a photo and names the classes. Reading that needs
PyYAML. Each line of boxes.jsonl has a photo's objects, with boxes as (x1, y1, x2, y2) in its pixels. PICTURE, such as
result.jpg, shows the first photos with their boxes.
"""

import functools
import json
import math
import sys
from pathlib import Path

import numpy as np
import yaml
from PIL import Image, ImageDraw, ImageOps

import blobflow as bf

FILTERS = {0: Image.NEAREST, 1: Image.BILINEAR, 2: Image.BICUBIC, 3: Image.BOX, 4: Image.LANCZOS}  # by OpenCV's number
COLORS = "#c62828", "#1565c0", "#2e7d32", "#6a1b9a", "#e65100", "#00838f"
SHOWN, SHOWN_HEIGHT = 4, 240


def padded(image, height, width, value):
    canvas = np.full((height, width, 3), value, np.float32)
    canvas[: image.shape[0], : image.shape[1]] = image
    return canvas


def prepare(steps, sample, rng):
    """Turns a decoded photo into the model's inputs. The stream calls it in its own threads."""
    image, original = sample["image"], np.array(sample["image"].shape[:2], np.float32)
    size = original
    for step in steps:
        if step["type"] == "Resize":
            size = np.array(step["target_size"], np.float32)
            if step["keep_ratio"]:
                size = np.rint(original * min(size.min() / original.min(), size.max() / original.max()))
            resized = Image.fromarray(image).resize(size[::-1].astype(int).tolist(), FILTERS[step.get("interp", 1)])
            image = np.asarray(resized)
        elif step["type"] == "NormalizeImage":
            image = image / np.float32(255 if step.get("is_scale", True) else 1)
            if step.get("norm_type", "mean_std") == "mean_std":
                image = (image - np.float32(step["mean"])) / np.float32(step["std"])
        elif step["type"] == "Pad":
            image = padded(image, *step["size"], step.get("fill_value", 114))
        elif step["type"] == "PadStride":
            stride = max(step["stride"], 1)
            image = padded(image, *(math.ceil(side / stride) * stride for side in image.shape[:2]), 0)
    return {"image": image.transpose(2, 0, 1).astype(np.float32), "im_shape": size, "scale_factor": size / original}


def detect(export, photos):
    """Yields each photo's path below the folder, and its objects."""
    config, model = yaml.safe_load(Path(export, "infer_cfg.yml").read_text()), bf.load(export, device="auto")
    steps, threshold = config["Preprocess"], config.get("draw_threshold", 0.5)
    if unknown := {step["type"] for step in steps} - {"Resize", "NormalizeImage", "Pad", "PadStride", "Permute"}:
        sys.exit(f"{export} prepares photos with {', '.join(sorted(unknown))}, which this example lacks")
    has_one_size = any(step["type"] == "Pad" or step.get("keep_ratio") is False for step in steps)
    batch_size = 8 if has_one_size and model.inputs["image"].shape[0] != 1 else 1
    inputs = functools.partial(prepare, steps)
    with bf.stream(
        photos, image="decode", map=inputs, batch_size=batch_size, fields=[*model.inputs, "_source"]
    ) as stream:
        for batch in stream:
            rows, counts, *_ = model.run({name: np.stack(list(batch[name])) for name in model.inputs}).values()
            for source, found in zip(batch["_source"], np.split(rows, counts.cumsum()[:-1]), strict=True):
                objects = [
                    {
                        "label": config["label_list"][int(label)],
                        "score": round(score, 3),
                        "box": np.round(box, 1).tolist(),
                    }
                    for label, score, *box in found.tolist()
                    if label >= 0 and score >= threshold
                ]
                yield source.decode(), objects


def draw(photos, results, path):
    """Puts the photos side by side, with their boxes."""
    labels, tiles = sorted({found["label"] for _, objects in results for found in objects}), []
    for name, objects in results:
        with Image.open(Path(photos, name)) as stored:
            photo = ImageOps.exif_transpose(stored).convert("RGB")
        scale = SHOWN_HEIGHT / photo.height
        tiles.append(photo.resize((math.ceil(photo.width * scale), SHOWN_HEIGHT)))
        pen = ImageDraw.Draw(tiles[-1])
        for found in objects:
            color, text = COLORS[labels.index(found["label"]) % len(COLORS)], f" {found['label']} {found['score']:.2f} "
            (x1, y1), (x2, y2) = np.sort(np.reshape(found["box"], (2, 2)) * scale, 0).tolist()
            pen.rectangle([x1, y1, x2, y2], outline=color, width=2)
            corner = min(x1, tiles[-1].width - pen.textlength(text)), max(y1 - 12, 0)
            pen.rectangle([corner, (corner[0] + pen.textlength(text), corner[1] + 12)], color)
            pen.text(corner, text, "white")
    sheet, left = Image.new("RGB", (sum(tile.width + 4 for tile in tiles) - 4, SHOWN_HEIGHT), "white"), 0
    for tile in tiles:
        sheet.paste(tile, (left, 0))
        left += tile.width + 4
    sheet.save(path, quality=90)


def main(export, photos, boxes, picture=None):
    first, count = [], 0
    with open(boxes, "w") as file:
        for name, objects in detect(export, photos):
            print(json.dumps({"photo": name, "objects": objects}), file=file)
            first, count = [*first, (name, objects)][:SHOWN], count + len(objects)
    if picture:
        draw(photos, first, picture)
    print(f"wrote {count} objects to {boxes}")


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    main(*sys.argv[1:])
