"""Steps without an operator run as Python in their place, and a transform may give several views."""

import numpy as np
import pytest
from PIL import Image, ImageOps

import blobflow as bf
from support.images import encoded, picture
from support.transforms import assert_within, in_python, streamed

PICTURES = [picture(i, 20 + i, 30) for i in range(3)]
FILES = [encoded(pixels, "PNG") for pixels in PICTURES]


@pytest.fixture
def t():
    return pytest.importorskip("torchvision.transforms")


def test_any_function_gets_a_pil_image(device):
    samples, operators = streamed(FILES, ImageOps.mirror, device)
    assert operators == ["DecodeImage", "Map"]
    assert_within(samples["image"], [pixels[:, ::-1] for pixels in PICTURES], 0)


def test_python_runs_between_operators(t, device):
    steps = [t.Resize((16, 18)), ImageOps.flip, ImageOps.grayscale, t.CenterCrop(9), t.ToTensor(), lambda x: x * 2]
    transform = t.Compose([*steps, t.Normalize([1], [2])])
    samples, operators = streamed(FILES, transform, device)
    assert " ".join(operators) == "DecodeImage Resize Map CenterCrop CropMirrorNormalize Map CropMirrorNormalize"
    assert_within(samples["image"], in_python(PICTURES, transform), 2 / 255)


def test_the_net_names_the_python_steps(t):
    with bf.stream({"image": FILES}, transform=t.Compose([ImageOps.flip, t.Lambda(ImageOps.flip)])) as stream:
        assert (stream.net.op[-1].type, stream.net.op[-1].name) == ("Map", "flip, Lambda")


def test_only_exact_types_with_possible_arguments_are_translated(t):
    class Resize(t.Resize):
        def forward(self, image):
            return ImageOps.invert(super().forward(image))

    patched, hooked = t.Resize(9), t.Resize(9)
    patched.forward = ImageOps.mirror
    hooked.register_forward_hook(lambda module, inputs, image: ImageOps.flip(image))
    unusual = [t.Resize(9, t.InterpolationMode.LANCZOS), t.Resize(9, max_size=11), t.RandomResizedCrop(9, (2, 3))]
    for step in [Resize(9), patched, hooked, *unusual, t.Pad(-2), t.RandomApply([t.Pad(1), ImageOps.flip], 1)]:
        samples, operators = streamed(FILES, step)
        assert operators == ["DecodeImage", "Map"]
        assert_within(samples["image"], in_python(PICTURES, step), 0)


def test_known_steps_stay_in_python_on_other_kinds_of_value(t):
    for first in (np.array, lambda image: image.convert("RGBA")):
        transform = t.Compose([first, t.ToTensor()])
        samples, operators = streamed(FILES, transform)
        assert operators == ["DecodeImage", "Map"]
        assert_within(samples["image"], in_python(PICTURES, transform), 0)


def test_sizes_may_change_after_the_first_records_if_a_crop_follows(t):
    files = [FILES[0]] * 20 + FILES
    with bf.stream({"image": files}, transform=t.Compose([ImageOps.flip, t.CenterCrop(8)]), batch_size=12) as stream:
        assert [batch["image"].shape for batch in stream] == [(12, 8, 8, 3), (11, 8, 8, 3)]


def test_a_step_that_changes_its_mode_is_an_error(t):
    transform = t.Compose([lambda image: image.convert("HSV" if image.height > 20 else "RGB"), t.ToTensor()])
    with pytest.raises(bf.DataError, match="not the kind of image that it gave at first"):
        streamed([FILES[0]] * 20 + FILES, transform)


def test_a_steps_own_error_keeps_its_type(t):
    with pytest.raises(TypeError, match="should be Tensor Image"):
        streamed(FILES, t.Normalize([0], [1]))


@pytest.mark.parametrize("raw", [False, True])
def test_single_records(t, raw):
    transform = t.Compose([t.RandomHorizontalFlip(1), ImageOps.flip, t.RandomHorizontalFlip(1), t.PILToTensor()])
    with bf.stream({"image": PICTURES[0][None] if raw else FILES[:1]}, transform=transform, batch_size=0) as stream:
        assert_within([batch["image"] for batch in stream], in_python(PICTURES[:1], transform), 0)


def test_views_share_one_decoding_and_draw_their_own_numbers(t, device):
    crop = t.RandomResizedCrop(8)
    samples, operators = streamed({"image": FILES, "y": np.arange(3)}, [crop, crop, t.CenterCrop(4)], device)
    assert list(samples) == ["image0", "image1", "image2", "y"]
    assert operators == ["DecodeImage", "RandomResizedCrop", "RandomResizedCrop", "CenterCrop"]
    assert not np.array_equal(samples["image0"], samples["image1"])
    assert_within(samples["image2"], in_python(PICTURES, t.CenterCrop(4)), 0)


def test_views_by_name():
    samples, _ = streamed(FILES, {"image": ImageOps.flip, "mirrored": ImageOps.mirror})
    assert list(samples) == ["image", "mirrored"]
    assert_within(samples["mirrored"], [pixels[:, ::-1] for pixels in PICTURES], 0)


def test_a_function_may_return_views():
    samples, _ = streamed(FILES, lambda image: (image, ImageOps.flip(image)), fields=["image1"])
    assert list(samples) == ["image1"]
    assert_within(samples["image1"], [pixels[::-1] for pixels in PICTURES], 0)


def test_orientation_can_be_ignored():
    exif = Image.Exif()
    exif[0x112] = 6
    files = [encoded(PICTURES[0], "PNG", exif=exif)]
    shapes = [streamed(files, ImageOps.flip, adjust_orientation=turn)[0]["image"][0].shape for turn in (True, False)]
    assert shapes == [(30, 20, 3), (20, 30, 3)]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"transform": 3}, "must be a function of an image"),
        ({"transform": []}, "at least one transform"),
        ({"transform": {"y": ImageOps.flip}}, 'would be named "y"'),
        ({"transform": lambda image: None}, "must give an image"),
        ({"transform": ImageOps.flip, "image": "train"}, "either image= or transform="),
        ({"transform": ImageOps.flip, "size": 8}, "size= does nothing for transform="),
        ({"transform": ImageOps.flip, "color": "bgr"}, "RGB or gray"),
    ],
)
def test_refusals(keywords, message):
    with pytest.raises(bf.Error, match=message):
        bf.stream({"image": FILES, "y": np.arange(3)}, **keywords)
