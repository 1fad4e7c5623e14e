"""Trains a tiny YOLO on drawn shapes with PaddlePaddle 2.6.2, and exports it as PaddleDetection would.

It writes shapes/model, and shapes/photos with pictures that training did not see, whose objects are in truth.json.
"""

import json
from pathlib import Path

import numpy as np
import paddle
from paddle import nn
from paddle.base.layer_helper import LayerHelper
from PIL import Image, ImageDraw

FOLDER = Path(__file__).with_name("shapes")
CLASSES = "circle", "square", "triangle"
SIDE, STRIDE, ANCHOR, STEPS, BATCH = 96, 8, 22, 1500, 16
CELLS = SIDE // STRIDE
CONFIG = f"""arch: YOLO
draw_threshold: 0.5
Preprocess:
- {{type: Resize, target_size: [{SIDE}, {SIDE}], keep_ratio: false, interp: 2}}
- {{type: NormalizeImage, mean: [0.5, 0.5, 0.5], std: [0.25, 0.25, 0.25], is_scale: true}}
- {{type: Permute}}
label_list: [{", ".join(CLASSES)}]
"""


def scene(rng, width, height):
    """Returns a picture, and a (class, x1, y1, x2, y2) for each of its shapes."""
    corners = Image.fromarray(rng.integers(185, 256, (2, 2, 3), np.uint8))
    picture, objects = corners.resize((width, height), Image.BILINEAR), []
    pen = ImageDraw.Draw(picture)
    for _ in range(7):
        size, kind = int(rng.uniform(0.17, 0.34) * height), int(rng.integers(3))
        x, y = int(rng.integers(width - size)), int(rng.integers(height - size))
        if all(min(x + size, c) - max(x, a) < 0 or min(y + size, d) - max(y, b) < 0 for _, a, b, c, d in objects):
            color = tuple(rng.permutation([rng.integers(90), rng.integers(170), rng.integers(230)]).tolist())
            if kind == 2:
                pen.polygon([x, y + size, x + size / 2, y, x + size, y + size], color)
            else:
                (pen.ellipse, pen.rectangle)[kind]([x, y, x + size, y + size], color)
            objects.append((kind, x, y, x + size, y + size))
    return picture, objects


def sample(rng):
    """An input, and the head's targets: the four cells nearest to a center predict its box."""
    width, height = int(rng.integers(160, 230)), 160
    picture, objects = scene(rng, width, height)
    target = np.zeros((8, CELLS, CELLS), "f")
    for kind, *box in objects:
        x1, y1, x2, y2 = np.array(box) / [width, height, width, height] * CELLS
        x, y, logs = (x1 + x2) / 2, (y1 + y2) / 2, np.log(np.array([x2 - x1, y2 - y1]) * STRIDE / ANCHOR)
        for row in range(int(y - 0.5), int(y + 0.5) + 1):
            for column in range(int(x - 0.5), int(x + 0.5) + 1):
                target[:, row, column] = x - column, y - row, *logs, 1, *np.eye(3)[kind]
    pixels = np.asarray(picture.resize((SIDE, SIDE), Image.BICUBIC), "f")
    return ((pixels / 255 - 0.5) / 0.25).transpose(2, 0, 1), target


class Detector(nn.Layer):
    def __init__(self):
        super().__init__()
        widths, layers = (3, 12, 20, 24, 24, 24), []
        for i in range(5):
            convolution = nn.Conv2D(widths[i], widths[i + 1], 3, 2 if i < 3 else 1, 1, bias_attr=False)
            layers += convolution, nn.BatchNorm2D(widths[i + 1]), nn.ReLU()
        self.head = nn.Sequential(*layers, nn.Conv2D(24, 8, 1))

    def loss(self, images, targets):
        y, is_object = self.head(images), targets[:, 4:5]
        entropies = nn.functional.binary_cross_entropy_with_logits(y[:, 4:], targets[:, 4:], reduction="none")
        errors = paddle.concat([nn.functional.sigmoid(y[:, :2]) * 3 - 1, y[:, 2:4]], 1) - targets[:, :4]
        return (
            entropies[:, :1].sum() + (entropies[:, 1:] * is_object).sum() + (errors.abs() * is_object).sum()
        ) / BATCH

    def forward(self, image, im_shape, scale_factor):
        sizes = (im_shape / scale_factor + 0.5).astype("int32")
        boxes, scores = paddle.vision.ops.yolo_box(
            self.head(image), sizes, [ANCHOR] * 2, 3, 0.01, STRIDE, scale_x_y=3.0
        )
        return suppressed(boxes, scores.transpose([0, 2, 1]))


def suppressed(boxes, scores):
    helper = LayerHelper("multiclass_nms3")
    out, index, counts = map(helper.create_variable_for_type_inference, ("float32", "int32", "int32"))
    limits = {"score_threshold": 0.05, "nms_top_k": 100, "keep_top_k": 20, "nms_threshold": 0.3}
    helper.append_op(
        type="multiclass_nms3",
        inputs={"BBoxes": boxes, "Scores": scores},
        outputs={"Out": out, "Index": index, "NmsRoisNum": counts},
        attrs=limits | {"background_label": -1, "normalized": False},
    )
    return out, counts


def export(model):
    shapes = {"image": [None, 3, SIDE, SIDE], "im_shape": [None, 2], "scale_factor": [None, 2]}
    specs = [paddle.static.InputSpec(shape, name=name) for name, shape in shapes.items()]
    paddle.jit.save(model, str(FOLDER / "model" / "model"), specs)
    (FOLDER / "model" / "model.pdiparams.info").unlink()
    (FOLDER / "model" / "infer_cfg.yml").write_text(CONFIG)
    path = FOLDER / "model" / "model.pdmodel"
    program = paddle.base.core.ProgramDesc(path.read_bytes())
    for i in range(program.block(0).op_size()):
        program.block(0).op(i).remove_attr("op_callstack")
    path.write_bytes(program.serialize_to_string())


if __name__ == "__main__":
    paddle.seed(0)
    rng, model = np.random.default_rng(0), Detector()
    images, targets = map(np.stack, zip(*(sample(rng) for _ in range(2000)), strict=True))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.01, STEPS)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())
    for step in range(STEPS):
        chosen = rng.integers(len(images), size=BATCH)
        loss = model.loss(paddle.to_tensor(images[chosen]), paddle.to_tensor(targets[chosen]))
        loss.backward()
        optimizer.step()
        optimizer.clear_grad()
        schedule.step()
        if step % 100 == 0:
            print(step, float(loss), flush=True)
    model.eval()
    export(model)
    (FOLDER / "photos").mkdir(exist_ok=True)
    rng, truth = np.random.default_rng(1), {}
    for i, width in enumerate((300, 240, 320)):
        picture, truth[f"{i}.jpg"] = scene(rng, width, 240)
        picture.save(FOLDER / "photos" / f"{i}.jpg", quality=85)
    (FOLDER / "truth.json").write_text(json.dumps(truth) + "\n")
