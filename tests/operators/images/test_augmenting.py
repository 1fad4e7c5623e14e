"""The augmenting operators with their randomness fixed, against Pillow and NumPy."""

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter, ImageOps

import blobflow as bf
from blobflow.operators.images.edits import cuda_code
from blobflow.operators.images.edits.jobs import PixelFormat
from blobflow.readers.formats.caffe2.tensor_protos import encode
from support.cases import Case, check
from support.databases import reading, write
from support.images import levels, picture, run
from support.nets import net, op

NOISE = np.random.default_rng(0).integers(0, 256, (37, 50, 3), np.uint8)
IMAGES = [picture(0, 45, 70) // 2 + 40, NOISE, NOISE[:1, :1], NOISE[:5, :2], np.full((20, 33, 3), 77, np.uint8)]
BATCH = np.stack([picture(i, 12, 18) for i in range(3)])
FILL = (10, 200, 30)
FILTERS = {"nearest": Image.NEAREST, "linear": Image.BILINEAR, "cubic": Image.BICUBIC}


def step(type, **arguments):
    return op(type, "x", "x", **arguments)


def hue_shifted(image, shift):
    hue, *rest = image.convert("HSV").split()
    return Image.merge("HSV", [hue.point(lambda level: (level + shift) % 256), *rest]).convert("RGB")


def pillows_resize(image, height, width, filter):
    """One axis at a time, in the order that Pillow has had since its version 13."""
    is_vertical_first = image.height - height > max(2 * (image.width - width), 0)
    return image.resize((image.width, height) if is_vertical_first else (width, image.height), filter).resize(
        (width, height), filter
    )


def warps(name, filter):
    ours, theirs, most = (
        {"interp_type": name, "fill_values": FILL},
        {"resample": filter, "fillcolor": FILL},
        int(filter > 0),
    )
    affine, perspective = (0.9, 0.3, -4.0, -0.2, 1.1, 3.5), (1.0, 0.125, -3.0, 0.0, 1.25, 1.0, 2**-8, 2**-7)
    return {
        f"affine {name}": (
            step("WarpAffine", matrix=affine, **ours),
            lambda x: x.transform(x.size, Image.AFFINE, affine, **theirs),
            most,
        ),
        f"perspective {name}": (
            step("WarpAffine", matrix=perspective, **ours),
            lambda x: x.transform(x.size, Image.PERSPECTIVE, perspective, **theirs),
            most,
        ),
        **{
            f"{axis} shear {name}": (
                step("WarpAffine", matrix=shear, **ours),
                lambda x, shear=shear: x.transform(x.size, Image.AFFINE, shear, **theirs),
                most,
            )
            for axis, shear in {"x": (1, 0.25, -9.75, 0, 1, 0), "y": (1, 0, 2, -0.25, 1, 0)}.items()
        },
        f"turn {name}": (step("RandomAffine", degrees=-27.5, **ours), lambda x: x.rotate(27.5, **theirs), most),
        f"expand {name}": (
            step("RandomAffine", degrees=50, expand=1, **ours),
            lambda x: x.rotate(-50, expand=True, **theirs),
            most,
        ),
    }


OLD = int(Image.__version__.startswith("12."))  # it rounds blends down, and stretches contrast in floats
# An operator, what Pillow does for it, and by how many levels they may differ.
RULES = {
    "invert": (step("Invert"), ImageOps.invert, 0),
    "solarize": (step("Solarize", threshold=99.5), lambda x: ImageOps.solarize(x, 99.5), 0),
    "posterize": (step("Posterize", bits=3), lambda x: ImageOps.posterize(x, 3), 0),
    "equalize": (step("Equalize"), ImageOps.equalize, 0),
    "autocontrast": (step("AutoContrast"), ImageOps.autocontrast, OLD),
    "gray": (step("Grayscale"), lambda x: x.convert("L").convert("RGB"), 0),
    "brightness": (step("ColorJitter", brightness=1.3), lambda x: ImageEnhance.Brightness(x).enhance(1.3), OLD),
    "contrast": (step("ColorJitter", contrast=0.6), lambda x: ImageEnhance.Contrast(x).enhance(0.6), OLD),
    "saturation": (step("ColorJitter", saturation=1.8), lambda x: ImageEnhance.Color(x).enhance(1.8), OLD),
    "hue": (step("ColorJitter", hue=-0.2), lambda x: hue_shifted(x, -51), 1),
    "sharpness": (step("Sharpness", factor=1.9), lambda x: ImageEnhance.Sharpness(x).enhance(1.9), OLD),
    "blur": (step("GaussianBlur", sigma=1.7), lambda x: x.filter(ImageFilter.GaussianBlur(1.7)), 1),
    "right angle": (step("RandomAffine", degrees=90, expand=1), lambda x: x.rotate(-90, expand=True), 0),
    "border": (
        step("PadBorder", padding=[1, 2, 3, 20], fill_values=FILL),
        lambda x: ImageOps.expand(x, (1, 2, 3, 20), FILL),
        0,
    ),
    "cubic resize": (
        step("Resize", size=[29, 64], interp_type="cubic"),
        lambda x: pillows_resize(x, 29, 64, Image.BICUBIC),
        1,
    ),
    "nearest resize": (
        step("Resize", size=[21, 49], interp_type="nearest"),
        lambda x: x.resize((49, 21), Image.NEAREST),
        0,
    ),
    **{key: rule for name, filter in FILTERS.items() for key, rule in warps(name, filter).items()},
}


@pytest.mark.parametrize("ours, theirs, most", RULES.values(), ids=list(RULES))
def test_a_rule_gives_what_pillow_does(device, ours, theirs, most):
    for got, image in zip(run(device, [ours], "x", x=IMAGES), IMAGES, strict=True):
        assert levels(got, np.asarray(theirs(Image.fromarray(image)))) <= most


def test_resizing_on_the_host_has_pillows_bits():
    for name, size in [("linear", (11, 130)), ("cubic", (90, 7)), ("cubic", (37, 31))]:
        got = run("cpu", [step("Resize", size=size, interp_type=name)], "x", x=IMAGES)
        assert np.array_equal(got, [pillows_resize(Image.fromarray(x), *size, FILTERS[name]) for x in IMAGES])


def test_chains_give_the_bits_of_their_steps_in_turn(device):
    """Each image takes its own steps, so it is packed into its own passes."""
    rng, exact = np.random.default_rng(1), [rule for rule in RULES.values() if not rule[2] and rule[0].type != "Resize"]
    for _ in range(6):
        chain, ops, feeds = [exact[i] for i in rng.integers(len(exact), size=9)], [], {}
        want = list(map(Image.fromarray, IMAGES))
        for i, (ours, theirs, _) in enumerate(chain):
            ops.append(type(ours).FromString(ours.SerializeToString()))
            enabled = np.ones(len(want), bool)
            if ours.type != "PadBorder":
                ops[-1].input.append(f"on{i}")
                feeds[f"on{i}"] = enabled = rng.random(len(want)) < 0.7
            want = [theirs(image) if on else image for image, on in zip(want, enabled, strict=True)]
        for got, image in zip(run(device, ops, "x", x=IMAGES, **feeds), want, strict=True):
            assert np.array_equal(got, image)


def one(type, inputs="x", **arguments):
    return op(type, inputs, "y", **arguments)


def padded(x, mode):
    return np.pad(x, [(0, 0), (30, 30), (2, 2), (0, 0)], mode)


def gaussian(x, sigma, radius):
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    wide = np.pad(x, [(0, 0), (0, 0), (radius, radius), (radius, radius)], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(wide, (len(weights),) * 2, (2, 3))
    return windows @ weights @ weights / weights.sum() ** 2


MASKS = (BATCH[..., 0].astype(np.int64) << 40) - 1
PLANES = BATCH.transpose(0, 3, 1, 2).astype(np.float32) / 255
CASES = {
    **{
        mode: Case(one("PadBorder", padding=[2, 30], padding_mode=mode), [BATCH], lambda x, mode=mode: padded(x, mode))
        for mode in ("edge", "reflect", "symmetric")
    },
    "pad masks": Case(
        one("PadBorder", padding=1, fill_values=-1, input_layout="HW"),
        [MASKS],
        lambda x: np.pad(x, [(0, 0), (1, 1), (1, 1)], constant_values=-1),
    ),
    "resize masks": Case(
        one("Resize", size=[4, 6], interp_type="nearest_floor", input_layout="HW"), [MASKS], lambda x: x[:, ::3, ::3]
    ),
    "centre": Case(one("CenterCrop", size=[7, 15]), [BATCH], lambda x: x[:, 2:9, 2:17]),
    "centre of one small image": Case(
        one("CenterCrop", size=[15, 18]), [BATCH[0]], lambda x: np.pad(x, [(1, 2), (0, 0), (0, 0)])
    ),
    "blur planes": Case(
        one("GaussianBlur", sigma=1.5, kernel_size=5, input_layout="CHW"), [PLANES], lambda x: gaussian(x, 1.5, 2)
    ),
    "one channel": Case(
        one("Grayscale", num_output_channels=1),
        [BATCH],
        lambda x: np.stack([Image.fromarray(image).convert("L") for image in x])[..., None],
    ),
    "never": Case(one("Invert", probability=0), [BATCH], lambda x: x),
    "no images": Case(one("RandAugment"), [BATCH[:0]], lambda x: x),
    "select": Case(
        one("SelectSamples", "c a b"),
        [np.array([0, 1, 0], np.int32), BATCH, ~BATCH],
        lambda c, a, b: np.stack([b[0], a[1], b[2]]),
    ),
    "blending masks": Case(one("RandomAffine", interp_type="linear"), [MASKS], raises="takes uint8 or float32"),
    "not colours": Case(one("Equalize"), [BATCH[..., :2]], raises="2 channels, but must have 1 or 3"),
    "small": Case(one("RandomCrop", size=15, padding=1), [BATCH], raises="sample 0: .* too small for a crop"),
    "fills": Case(one("PadBorder", padding=1, fill_values=[1, 2]), [BATCH], raises="fill_values has 2 values"),
    "large fill": Case(one("PadBorder", padding=1, fill_values=300), [BATCH], raises="uint8 pixels cannot hold"),
    "huge": Case(one("PadBorder", padding=32768), [BATCH], raises="too large to edit"),
    "range": Case(one("ColorJitter", contrast=[2, 1]), [BATCH], raises="contrast must be .*low, high"),
    "even kernel": Case(one("GaussianBlur", kernel_size=4), [BATCH], raises="must be odd"),
    "flat matrix": Case(one("WarpAffine", matrix=[1, 1, 0, 1, 1, 0]), [BATCH], raises="invertible"),
    "operation": Case(one("RandAugment", operations=["Rotat"]), [BATCH], raises='no operation "Rotat"'),
    "bin": Case(one("RandAugment", magnitude=31), [BATCH], raises="whole number below 31"),
    "policy": Case(one("AutoAugment", policy=["Rotate 2 9"]), [BATCH], raises="not a name, a probability"),
    "named policy": Case(one("AutoAugment", policy="v0"), [BATCH], raises='torchvision has no policy "v0"'),
    "label": Case(
        op("MixUp", "x l", "y m", num_classes=2), [BATCH, np.arange(3)], raises="sample 2: the label is 2, but"
    ),
}


@pytest.mark.parametrize("case", CASES.values(), ids=list(CASES))
def test_case(case, device):
    check(case, device)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect"])
def test_a_crop_of_a_pending_resize_is_that_of_its_result(tmp_path, mode):
    ops = [
        op("Resize", "x", "x", shorter=9),
        op("RandomCrop", "x", "y", size=[4, 16], padding=5, padding_mode=mode, seed=1),
    ]
    path = write(tmp_path / "db", [encode(NOISE, np.int32(i)) for i in range(50)])
    (lazy,), (both,) = (bf.stream(reading(path, *ops, outputs=names)) for names in ("y", "x y"))
    assert np.array_equal(lazy["y"], both["y"])


def test_an_expanded_batch_is_ragged():
    assert bf.infer(net(step("RandomAffine", degrees=9, expand=1)), {"x": BATCH})["x"].ragged


def test_the_generated_cuda_compiles_with_nvrtc():
    core, source = pytest.importorskip("cuda.core"), cuda_code.source(PixelFormat(np.dtype(np.uint8), 3, 3, False))
    code = core.Program(source, "c++", core.ProgramOptions(arch="sm_90")).compile("cubin").code
    assert all(name in code for name in (b"edit", b"measure", b"tabulate"))
