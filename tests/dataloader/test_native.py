"""The data sets of torchvision and Hugging Face that `bf.DataLoader` reads without their Python."""

import collections
import itertools

import numpy as np
import PIL.Image
import pytest

import blobflow as bf

torch = pytest.importorskip("torch")
data = torch.utils.data
pytestmark = pytest.mark.slow  # importing those packages takes seconds


@pytest.fixture
def vision():
    return pytest.importorskip("torchvision")


def pixels(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


def image_set(vision, name, folder, transform):
    if name == "ImageFolder":
        for i, image in enumerate(pixels(10, 12, 12, 3)):
            (folder / f"class{i % 3}").mkdir(exist_ok=True)
            PIL.Image.fromarray(image).save(folder / f"class{i % 3}" / f"{i}.png")
        return vision.datasets.ImageFolder(folder, transform)
    dataset = object.__new__(getattr(vision.datasets, name))  # its constructor wants the real files
    dataset.transform, dataset.target_transform = transform, None
    if name == "MNIST":
        dataset.data, dataset.targets = torch.from_numpy(pixels(10, 12, 12)), torch.arange(10)
    else:
        dataset.data, dataset.targets = pixels(10, 12, 12, 3), list(range(10))
    return dataset


@pytest.mark.parametrize("name", ["ImageFolder", "CIFAR10", "MNIST"])
def test_images_are_pytorchs_without_getitem(vision, name, tmp_path, monkeypatch):
    steps = vision.transforms
    transform = steps.Compose([steps.CenterCrop(8), steps.ToTensor(), steps.Normalize([0.5], [0.25])])
    whole = image_set(vision, name, tmp_path, transform)
    dataset = data.ConcatDataset([data.Subset(whole, [7, 1, 1]), whole])
    options = {"batch_size": 4, "sampler": [12, 0, 5, 2, 1, 9]}
    expected = list(data.DataLoader(dataset, **options))
    torch.testing.assert_close(
        list(bf.DataLoader(dataset, collate_fn=lambda s: data.default_collate(s), **options)), expected
    )
    monkeypatch.setattr(type(whole), "__getitem__", None)
    torch.testing.assert_close(list(bf.DataLoader(dataset, num_workers=2, **options)), expected)


def test_random_transforms_resume_whatever_the_workers(vision, tmp_path, monkeypatch):
    steps = vision.transforms
    noise = steps.Lambda(lambda x: x + torch.rand(()))
    dataset = image_set(
        vision, "ImageFolder", tmp_path, steps.Compose([steps.RandomResizedCrop(8), steps.ToTensor(), noise])
    )
    monkeypatch.setattr(type(dataset), "__getitem__", None)
    loader, resumed = (bf.DataLoader(dataset, 4, shuffle=True, num_workers=workers) for workers in (0, 2))
    first, loop = list(loader), iter(loader)
    assert not torch.equal(next(loop)[0], first[0][0])
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close([*resumed, *resumed], [*loop, *loader], rtol=0, atol=0)


def test_a_damaged_image_is_named_and_costs_only_its_batch(vision, tmp_path):
    dataset = image_set(vision, "ImageFolder", tmp_path, vision.transforms.ToTensor())
    (tmp_path / "class1" / "4.png").write_bytes(b"no image")
    loop = iter(bf.DataLoader(dataset, 4))
    next(loop)
    with pytest.raises(bf.DataError, match="4.png"):
        next(loop)
    assert [labels.tolist() for _, labels in loop] == [[2, 2]]


@pytest.mark.parametrize("format", [None, "torch"])
def test_arrow_rows_are_hugging_faces(format, monkeypatch):
    datasets = pytest.importorskip("datasets")
    columns = {"ids": pixels(9, 3).astype(np.int32), "score": np.arange(9) / 4, "ragged": [[1] * i for i in range(9)]}
    part = datasets.Dataset.from_dict(columns)
    whole = datasets.concatenate_datasets([part.select(range(2, 7)), part]).shuffle(seed=0, keep_in_memory=True)
    cases = [(whole.with_format(format), list), (whole.with_format(format, ["score", "ids"]), None)]
    expected = [list(data.DataLoader(dataset, 5, collate_fn=collate_fn)) for dataset, collate_fn in cases]
    monkeypatch.setattr(datasets.Dataset, "__getitems__", None)
    monkeypatch.setattr(datasets.Dataset, "__getitem__", None)
    found = [list(bf.DataLoader(dataset, 5, collate_fn=collate_fn)) for dataset, collate_fn in cases]
    assert repr(found) == repr(expected)


def test_an_endless_sampler_is_read_in_spans_and_resumes(vision, tmp_path, monkeypatch):
    monkeypatch.setattr("blobflow.torch.sources._SPAN_RECORDS", 12)
    steps = vision.transforms
    dataset = image_set(vision, "CIFAR10", tmp_path, steps.Compose([steps.RandomCrop(8), steps.ToTensor()]))
    monkeypatch.setattr(type(dataset), "__getitem__", None)
    loader, resumed = (bf.DataLoader(dataset, 4, sampler=data.RandomSampler(dataset, True, 1 << 40)) for _ in range(2))
    loop = iter(loader)
    list(itertools.islice(loop, 4))
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close(*(list(itertools.islice(each, 6)) for each in (resumed, loop)), rtol=0, atol=0)


def test_what_only_pillow_reads_and_a_late_change_of_size_are_pytorchs(vision, tmp_path):
    steps = vision.transforms
    dataset = image_set(vision, "ImageFolder", tmp_path, steps.Compose([steps.ToTensor(), lambda x: x * 2]))
    dataset.samples *= 20
    PIL.Image.fromarray(pixels(12, 12, 3)).save(tmp_path / "a.png", "PCX")
    PIL.Image.fromarray(pixels(9, 12, 3)).save(tmp_path / "b.png")
    dataset.samples[70], dataset.samples[71] = (str(tmp_path / "a.png"), 0), (str(tmp_path / "b.png"), 1)
    torch.testing.assert_close(*(list(kind(dataset, 1)) for kind in (bf.DataLoader, data.DataLoader)))


Views = collections.namedtuple("Views", "whole part")


@pytest.mark.parametrize("result", ["image", "list", "dict", "named tuple"])
def test_a_collate_function_sees_pytorchs_samples(vision, result, tmp_path, monkeypatch):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    last = {
        "image": v2.Identity(),
        "list": lambda x: [x, x[:, :4]],
        "dict": lambda x: {"a": x, "b": x[:, :4]},
        "named tuple": lambda x: Views(x, x[:, :4]),
    }
    steps = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32), last[result]])
    dataset, calls = image_set(vision, "ImageFolder", tmp_path, steps), []
    for collate_fn in None, list:
        expected = list(data.DataLoader(dataset, 4, collate_fn=collate_fn))
        with monkeypatch.context() as patch:
            patch.setattr(type(dataset), "__getitem__", counted(type(dataset).__getitem__, calls))
            assert repr(list(bf.DataLoader(dataset, 4, collate_fn=collate_fn))) == repr(expected)
    assert len(calls) == (21 if result == "named tuple" else 1)


def counted(function, calls):
    return lambda *arguments: calls.append(arguments) or function(*arguments)


def test_mixing_in_a_collate_function_resumes(vision, tmp_path):
    v2 = pytest.importorskip("torchvision.transforms.v2")
    dataset = image_set(vision, "CIFAR10", tmp_path, v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]))
    mix = v2.RandomChoice([v2.CutMix(num_classes=10), v2.MixUp(num_classes=10)])
    loader, resumed = (
        bf.DataLoader(dataset, 3, True, collate_fn=lambda s: mix(*data.default_collate(s))) for _ in "ab"
    )
    assert next(loop := iter(loader))[1].shape == (3, 10)
    resumed.load_state_dict(loader.state_dict())
    torch.testing.assert_close(list(resumed), list(loop), rtol=0, atol=0)


def test_masks_and_boxes_keep_their_types_across_processes(vision):
    types = pytest.importorskip("torchvision.tv_tensors")
    boxes = types.BoundingBoxes([[1, 2, 3, 4]], format="XYWH", canvas_size=(99, 99))
    samples = [(types.Image(pixels(3, 99, 99)), {"boxes": boxes, "masks": types.Mask(pixels(0, 99, 99))})]
    (batch,) = bf.DataLoader(samples, num_workers=1, collate_fn=list)
    assert repr(batch) == repr(samples)
