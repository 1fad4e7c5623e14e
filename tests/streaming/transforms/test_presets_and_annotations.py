"""The keywords of `image=`, and the masks and boxes that follow an image."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import blobflow as bf
from support.images import MEAN, STD, encoded, picture, resized
from support.transforms import assert_within, streamed

PICTURES = [picture(i, 40 + 3 * i, 60 - 5 * i) for i in range(6)]
FILES = [encoded(pixels, "PNG") for pixels in PICTURES]


def preset(data, device="cpu", **keywords):
    return streamed(data, None, device, **keywords)[0]


@pytest.mark.parametrize("name", ["nearest", "bilinear", "bicubic"])
def test_interpolation(name):
    square = [picture(i, 31, 31) for i in range(2)]
    ours = preset(np.stack(square), image="eval", size=20, resize=20, interpolation=name, dtype="uint8", layout="HWC")
    assert_within(ours["image"], [resized(pixels, 20, 20, Image.Resampling[name.upper()]) for pixels in square], 1)


def test_dtypes_and_layouts_hold_the_same_crops(device):
    usual, half, plain = (
        np.stack(preset(FILES, device, image="train", size=16, **keywords)["image"])
        for keywords in ({}, {"dtype": np.float16}, {"dtype": "uint8", "layout": "HWC"})
    )
    assert_within(half, usual.astype(np.float16), 0)
    assert_within(((plain - MEAN) / STD).astype(np.float32).transpose(0, 3, 1, 2), usual, 0.51 / STD.min())


def test_bfloat16():
    torch = pytest.importorskip("torch")
    usual, ours = (
        next(iter(bf.stream({"image": FILES}, image="eval", size=8, output="torch", dtype=dtype)))["image"]
        for dtype in (None, torch.bfloat16)
    )
    assert ours.dtype == torch.bfloat16 and torch.equal(ours, usual.bfloat16())


def annotated():
    """Black images with a white box, whose mask is 200 inside it. The last has no box."""
    data = {"image": [], "mask": [], "boxes": []}
    for i, pixels in enumerate(PICTURES):
        boxes, mask = np.array([[5 + i, 9, 24 + i, 30]] * (i < 5), np.int64).reshape(-1, 4), 0 * pixels[..., 0]
        for left, top, right, bottom in boxes:
            mask[top:bottom, left:right] = 200
        data["image"].append(encoded(np.dstack([mask // 200 * 255] * 3), "PNG"))
        data["mask"].append(encoded(mask, "PNG"))
        data["boxes"].append(boxes)
    return data


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_masks_and_boxes_follow_a_preset(mode, device):
    keywords = {"mask_field": "mask", "box_field": "boxes", "dtype": "uint8", "interpolation": "nearest"}
    samples = preset(annotated(), device, image=mode, size=32, epochs=3, **keywords)
    assert [len(boxes) for boxes in samples["boxes"]] == [1, 1, 1, 1, 1, 0] * 3
    for image, mask, boxes in zip(*samples.values(), strict=True):
        assert np.array_equal(mask, image[0] // 255 * 200) and ((boxes >= 0) & (boxes <= 32)).all()
        if mask.any():
            rows, columns = mask.nonzero()
            assert abs(boxes[0] - [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).max() <= 0.51


@pytest.mark.parametrize("kind", ["palette", "16 bits", "colours", "int64", "stack"])
def test_a_masks_numbers_are_unchanged(kind, tmp_path):
    numbers = np.random.default_rng(0).integers(0, 200, (8, 8, 3))
    stored = {"16 bits": (numbers[..., 0] * 300).astype(np.uint16), "colours": numbers.astype(np.uint8)}
    stored |= {"int64": numbers[..., 0] - (1 << 40), "stack": numbers.T[:2] > 99}
    mask = stored.get(kind, numbers[..., 0].astype(np.uint8))
    field = mask[None] if kind in ("int64", "stack") else [encoded(mask, "PNG")]
    if kind == "palette":
        image = Image.fromarray(mask)
        image.putpalette(bytes(range(256))[::-1] * 3)
        image.save(tmp_path / "mask.png")
        field = [(tmp_path / "mask.png").read_bytes()]
    data = {"image": picture(0, 8, 8)[None], "mask": field}
    rows, columns = (1, 2) if kind == "stack" else (0, 1)
    ours = preset(data, image="eval", size=16, resize=16, mask_field="mask")["mask"]
    assert_within(ours, [mask.repeat(2, rows).repeat(2, columns)], 0)


def test_a_mask_of_another_size_is_a_bad_record():
    data = annotated()
    data["mask"][2] = data["mask"][0]
    with pytest.raises(bf.DataError, match="2.*the mask is 40 high and 60 wide, but its image is 46 high and 50 wide"):
        preset(data, image="train", size=8, mask_field="mask")
    assert len(preset(data, image="train", size=8, mask_field="mask", on_error="skip")["mask"]) == 5


def v2_recipes():
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    types = pytest.importorskip("torchvision.tv_tensors")
    dtypes = {types.Image: torch.float32, types.Mask: torch.int64, "others": None}
    return {
        "native": [v2.Resize((23, 31)), v2.RandomHorizontalFlip(1), v2.CenterCrop(17), v2.RandomInvert(1)],
        "tensors": [v2.ToImage(), v2.Pad(3, {types.Mask: 255, "others": 9}), v2.Resize(30), v2.ToDtype(dtypes, True)],
        "warp": [v2.RandomAffine((90, 90), scale=(1, 1)), v2.RandomVerticalFlip(1)],
        "python": [v2.CenterCrop(32), v2.RandomResize(20, 21), v2.RandomHorizontalFlip(1)],
    }


@pytest.mark.parametrize("name", ["native", "tensors", "warp", "python"])
def test_masks_and_boxes_are_torchvisions(name):
    steps = v2_recipes()[name]
    from torchvision import tv_tensors
    from torchvision.transforms import v2

    data = {key: values[:5:2] for key, values in annotated().items()}
    masks = [np.random.default_rng(0).integers(0, 9, pixels.shape[:2], np.uint8) for pixels in PICTURES[:5:2]]
    data |= {"image": FILES[:5:2], "mask": [encoded(mask, "PNG") for mask in masks]}
    samples, operators = streamed(data, v2.Compose(steps), mask_field="mask", box_field="boxes")
    assert ("Map" in operators) == (name == "python")
    for i, (pixels, mask, boxes) in enumerate(zip(PICTURES[:5:2], masks, data["boxes"], strict=True)):
        boxes = tv_tensors.BoundingBoxes(boxes.astype(np.float32), format="XYXY", canvas_size=mask.shape)
        theirs = v2.Compose(steps)(Image.fromarray(pixels), tv_tensors.Mask(mask), boxes)
        tolerances = (2 / 255 if name == "tensors" else 2, 0, 1e-3)
        for ours, expected, tolerance in zip(samples.values(), theirs, tolerances, strict=True):
            assert_within([ours[i]], [np.asarray(expected)], tolerance)


def test_a_v2_step_drops_boxes_with_their_labels():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    data = {"image": FILES[:1], "boxes": np.array([[[0, 0, 4, 4], [25, 15, 35, 25]]]), "labels": np.array([[7, 8]])}
    samples, _ = streamed(data, v2.Compose([v2.CenterCrop(20), v2.SanitizeBoundingBoxes()]), box_field="boxes")
    assert (samples["boxes"][0].tolist(), samples["labels"][0].tolist()) == ([[5, 5, 15, 15]], [8])


def test_each_view_has_its_own_mask():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    crop = v2.RandomCrop(24)
    samples, _ = streamed(annotated(), {"a": crop, "b": crop}, mask_field="mask")
    assert list(samples) == ["a", "b", "a_mask", "b_mask", "boxes"]
    for view in "ab":
        assert_within(samples[f"{view}_mask"], [image[..., 0] // 255 * 200 for image in samples[view]], 0)
    assert not np.array_equal(samples["a_mask"], samples["b_mask"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transform": ImageOps.flip, "mask_field": "mask"}, "flip runs as Python on the image alone"),
        ({"image": "train", "mask_field": "masks"}, 'no field "masks"'),
        ({"image": "train", "mask_field": "mask", "image_field": "mask"}, "must name different fields"),
        ({"image": "train", "box_field": "mask"}, "needs rows of x1, y1, x2, y2"),
        ({"image": "train", "mask_field": "y"}, "needs image files, or arrays"),
        ({"image": "train", "interpolation": "lanczos"}, 'must be "nearest", "bilinear" or "bicubic"'),
        ({"image": "train", "dtype": "int8"}, "dtype= must be"),
        ({"image": "train", "dtype": "uint8", "mean": 0.5}, "not normalised"),
        ({"image": "train", "dtype": "bfloat16"}, 'output="torch"'),
        ({"image": "train", "layout": "NHWC"}, 'must be "CHW" or "HWC"'),
        ({"image": "decode", "layout": "CHW"}, "does nothing"),
        ({"mask_field": "mask"}, "goes with image="),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(bf.Error, match=message):
        bf.stream(annotated() | {"y": np.arange(6)}, **keywords)


def test_torchvisions_masks_and_boxes_follow_without_being_named():
    torch, v2 = pytest.importorskip("torch"), pytest.importorskip("torchvision.transforms.v2")
    from torchvision import tv_tensors

    def sample(pixels, form="XYXY"):
        boxes = tv_tensors.BoundingBoxes([[0.0, 0, 2, 2], [15, 15, 25, 30]], format=form, canvas_size=pixels.shape[:2])
        target = {"boxes": boxes, "masks": tv_tensors.Mask(pixels[..., 0]), "labels": torch.tensor([7, 8])}
        return {"image": Image.fromarray(pixels), "target": target}

    transform = v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop(24), v2.SanitizeBoundingBoxes()])
    (batch,) = bf.stream(list(map(sample, PICTURES[:3])), transform=transform)
    for i, pixels in enumerate(PICTURES[:3]):
        _, target = transform(*sample(pixels).values())
        assert all(np.array_equal(batch[f"target.{name}"][i], value) for name, value in target.items())
    with pytest.raises(bf.Unsupported, match='"target.boxes" are XYWH'):
        bf.stream([sample(PICTURES[0], "XYWH")], transform=transform)
