"""`bf.stream` with `image=` and `map=`."""

import json
import threading

import numpy as np
import pytest

import blobflow as bf
from support.images import MEAN, STD, decoded, decoder_levels, encoded, folder, levels, picture, resized, unnormalised
from support.nets import host


def as_torchvision(pixels, size, shorter):
    height, width = (int(shorter * side / min(pixels.shape[:2])) for side in pixels.shape[:2])
    top, left = round((height - size) / 2), round((width - size) / 2)
    return resized(pixels, height, width)[top : top + size, left : left + size]


@pytest.mark.parametrize(
    "options, size, shorter", [({}, 224, 256), ({"size": 28}, 28, 32), ({"size": 9, "resize": 9}, 9, 9)]
)
def test_eval_is_torchvisions(tmp_path, device, options, size, shorter):
    (batch,) = bf.stream(folder(tmp_path, 12), device, image="eval", **options)
    want = [as_torchvision(decoded(encoded(picture(i))), size, shorter) for i in range(12)]
    assert batch["image"].dtype == np.float32 and list(batch) == ["image", "label"]
    assert levels(unnormalised(batch["image"]), np.array(want)) <= max(1, decoder_levels(device))


def test_train_crops_and_flips_half(device):
    ramps = np.stack([*np.indices((100, 200)), np.zeros((100, 200))], axis=-1).astype(np.uint8)
    (batch,) = bf.stream({"pixels": np.stack([ramps] * 400)}, device, image="train", size=(20, 30), batch_size=400)
    images = unnormalised(batch["pixels"])
    across, down = images[:, 0, -1, 1] - images[:, 0, 0, 1], images[:, -1, 0, 0] - images[:, 0, 0, 0]
    assert images.shape == (400, 20, 30, 3) and 160 < (across < 0).sum() < 240
    assert 30 < down.min() < 45 and down.max() > 90 and abs(across).max() < 134


@pytest.mark.parametrize("shape, axes", [((8, 8, 3), (2, 0, 1)), ((3, 8, 8), (0, 1, 2)), ((8, 8), (0, 1))])
@pytest.mark.parametrize("batch_size", [0, 1])
def test_raw_pixels_in_any_layout(device, shape, axes, batch_size):
    x = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    options = {"size": 8, "mean": 0.5, "std": 0.25, "batch_size": batch_size}
    (batch,) = bf.stream({"x": x[None], "y": np.zeros(1)}, device, image="eval", resize=8, **options)
    (train,) = bf.stream({"x": x[None]}, device, image="train", **options)
    want = ((x.transpose(axes) / 255 - 0.5) / 0.25).reshape(*[1] * batch_size, -1, 8, 8)
    assert levels(host(batch["x"]), want) < 1e-6 and train["x"].shape == want.shape


def test_colors_bring_their_own_statistics(tmp_path):
    path = folder(tmp_path, 2, "PNG")
    rgb, bgr, gray = (
        next(iter(bf.stream(path, image="eval", size=7, color=c)))["image"] for c in ("rgb", "bgr", "gray")
    )
    assert np.array_equal(bgr[:, ::-1], rgb)
    assert levels(gray[:, 0] * STD.mean() + MEAN.mean(), unnormalised(rgb) @ [0.299, 0.587, 0.114]) < 1.5


PIXELS = np.zeros((2, 8, 8, 3), np.uint8)


@pytest.mark.parametrize(
    "data, options, message",
    [
        ({"x": PIXELS}, {"image": "trian"}, 'did you mean "train"'),
        ({"x": PIXELS}, {"size": 8}, "size= goes with image="),
        ({"x": PIXELS}, {"image": "train", "size": 0}, "size= must be"),
        ({"x": PIXELS}, {"image": "train", "mean": [124, 116, 104]}, "divide it by 255"),
        ({"x": PIXELS}, {"image": "train", "color": "gray"}, "color= does nothing .* raw pixels"),
        ({"x": PIXELS}, {"image": "eval", "resize": 99}, "at least size="),
        ({"x": PIXELS}, {"image": "eval", "image_field": "y"}, 'no field "y"'),
        ({"x": PIXELS, "y": PIXELS}, {"image": "eval"}, "any of the fields x, y could be"),
        ({"x": np.zeros(2)}, {"image": "eval"}, "has only x: float64"),
        ({"x": PIXELS}, {"map": 3}, "map= must be a function"),
        ({"x": PIXELS}, {"map": lambda sample, rng: None}, "record 0: map must return a dict"),
        ({"x": PIXELS}, {"map": lambda sample, rng: {"x": object()}}, 'record 0: field "x" from map'),
    ],
)
def test_mistakes(data, options, message):
    with pytest.raises(bf.Error, match=message):
        bf.stream(data, **options)


def test_the_image_field_can_be_named():
    (batch,) = bf.stream({"image": PIXELS, "other": PIXELS}, image="eval", size=4, image_field="other")
    assert batch["other"].shape == (2, 3, 4, 4) and batch["image"].shape == PIXELS.shape


def test_a_resumed_run_repeats_its_crops(tmp_path, device):
    path, options = folder(tmp_path, 10), {"image": "train", "size": 8, "shuffle": True, "batch_size": 3, "epochs": 3}
    stream = bf.stream(path, device, seed=7, **options)
    loop = iter(stream)
    for _ in range(5):
        next(loop)
    resumed = bf.stream(path, device, threads=1, cache=1, **options)
    resumed.load_state_dict(json.loads(json.dumps(stream.state_dict())))
    got, want = ([host(batch["image"]).tobytes() for batch in rest] for rest in (resumed, loop))
    assert got == want and len(want) == 7


@pytest.mark.parametrize("on", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pytorch_model_learns_from_the_batches(tmp_path, on):
    torch = pytest.importorskip("torch")
    for i in range(48):
        pixels = picture(i) // 2
        pixels[..., i % 3] += 127
        (tmp_path / "rgb"[i % 3]).mkdir(exist_ok=True)
        (tmp_path / "rgb"[i % 3] / f"{i}.jpg").write_bytes(encoded(pixels))
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()
    model = torch.nn.Sequential(*layers, torch.nn.Linear(8, 3)).to(on)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for batch in bf.stream(
        tmp_path, on, image="train", size=16, batch_size=16, shuffle=True, epochs=10, output="torch"
    ):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
        optimizer.step()
    (batch,) = bf.stream(tmp_path, on, image="eval", size=16, output="torch")
    assert batch["label"].dtype == torch.int64 and torch.equal(model(batch["image"]).argmax(1), batch["label"])


NUMBERS = {"i": np.arange(40), "x": np.ones((40, 2), np.float32)}


def test_map_makes_fields_of_any_kind_in_the_workers(device):
    threads = set()

    def function(sample, rng):
        threads.add(threading.current_thread().name.rstrip("_0123456789"))
        sample["x"] *= sample["i"]
        return {
            "x": sample["x"],
            "name": f"é{sample['i']}",
            "tokens": list(range(sample["i"] % 3)),
            "odd": sample["i"] % 2 == 1,
        }

    stream = bf.stream(NUMBERS, device, map=function, batch_size=39, cache=1)
    threads.clear()
    for _ in range(2):
        batch, last = stream
        assert host(batch["x"]).tolist() == [[i, i] for i in range(39)] and host(batch["odd"]).dtype == bool
        assert [host(row).tolist() for row in batch["tokens"]][:3] == [[], [0], [0, 1]]
        assert list(last) == ["x", "name", "tokens", "odd"] and last["name"][0] == "é39"
        assert isinstance(last["tokens"], bf.TensorList) and last["tokens"].dtype == np.int64
        assert isinstance(batch["x"], np.ndarray) == (device == "cpu")
    assert threads == {"blobflow-reader"} and (NUMBERS["x"] == 1).all()


def test_the_generator_follows_from_the_seed_the_epoch_and_the_record():
    def draw(sample, rng):
        return {"i": sample["i"], "r": [rng.random(dtype=np.float32), rng.normal()][sample["i"] % 2]}

    def epochs(**options):
        stream = bf.stream(NUMBERS, map=draw, **options)
        return [{(i, r) for b in stream for i, r in zip(b["i"].flat, b["r"].flat, strict=True)} for _ in range(2)]

    first, second = epochs(threads=1)
    assert epochs(batch_size=7, shuffle=True, threads=3) == epochs(batch_size=0) == [first, second]
    assert len({r for _, r in first | second | epochs(seed=1)[0]}) == 120


def test_map_sees_the_finished_image(tmp_path, device):
    options = {"image": "train", "size": 8}
    (plain,) = bf.stream(folder(tmp_path, 3), device, **options)
    (batch,) = bf.stream(tmp_path, device, map=lambda sample, rng: sample | {"image": -sample["image"]}, **options)
    assert np.array_equal(host(batch["image"]), -host(plain["image"])) and host(batch["label"]).tolist() == [0, 1, 2]


def fail(error):
    raise error


@pytest.mark.parametrize("at", [3, 25])
@pytest.mark.parametrize(
    "result, error, message",
    [
        (lambda: fail(ValueError("no good")), ValueError, "no good"),
        (lambda: {}["key"], KeyError, ""),
        (lambda: {"j": 0}, bf.DataError, r"fields \['j'\], but at first \['i'\]"),
        (lambda: {"i": [1, 2]}, bf.DataError, "rank 1, but at first it was int64 of rank 0"),
        (lambda: {"i": "text"}, bf.DataError, "is string of rank 0"),
    ],
)
def test_an_error_in_map_names_its_record_or_is_skipped(at, result, error, message):
    def function(sample, rng):
        return result() if sample["i"] == at else {"i": sample["i"]}

    seen = []
    with pytest.raises(error, match=f"record {at}\\b.*{message}"):
        seen.extend(bf.stream(NUMBERS, map=function, batch_size=2))
    stream = bf.stream(NUMBERS, map=function, batch_size=9, on_error="skip")
    assert [i for batch in stream for i in batch["i"]] == [i for i in range(40) if i != at]
    assert len(seen) == at // 2 and len(stream.skipped) == 1


@pytest.mark.parametrize("error", [StopIteration, bf.EndOfData])
def test_map_cannot_end_the_loop(error):
    stream = bf.stream(NUMBERS, map=lambda sample, rng: fail(error("over")) if sample["i"] == 25 else sample)
    with pytest.raises(bf.DataError, match=f"record 25: {error.__name__} was raised"):
        list(stream)


@pytest.mark.parametrize(
    "selection", [{"indices": range(100, 110)}, {"weights": np.arange(110) >= 100}], ids=["indices", "weights"]
)
def test_map_sees_only_the_records_that_are_selected(selection):
    seen = set()
    list(bf.stream({"i": np.arange(110)}, map=lambda sample, rng: seen.add(int(sample["i"])) or sample, **selection))
    assert seen == set(range(100, 110))


def test_map_is_tried_past_bad_records_at_the_start(tmp_path):
    options = {"image": "eval", "size": 4, "map": lambda sample, rng: sample}
    (batch,) = bf.stream(folder(tmp_path / "a", 12, changed=dict.fromkeys(range(9), b"x")), on_error="skip", **options)
    assert batch["label"].tolist() == [9, 10, 11]
    with pytest.raises(bf.DataError, match="^000/image.jpg: it is not an image"):
        bf.stream(folder(tmp_path / "b", 20, changed=dict.fromkeys(range(20), b"x")), **options)


@pytest.mark.parametrize(
    "selection", [{"indices": [2, 1, 2, 0, 2, 2]}, {"weights": [1, 1, 1, 1, 9, 0]}], ids=["indices", "weights"]
)
def test_a_record_that_comes_again_gets_a_new_crop(tmp_path, device, selection):
    def crops(on=device, **more):
        stream = bf.stream(tmp_path, on, image="train", size=8, shuffle=True, on_error="skip", **selection, **more)
        return [image.tobytes() for batch in stream for image in host(batch["image"])]

    folder(tmp_path, 6, "PNG", changed={1: b"x"})
    whole = crops()
    assert len(set(whole)) == len(whole) > 4
    assert crops(batch_size=2, cache=1) == whole == crops(num_shards=2, shard_id=0) + crops(num_shards=2, shard_id=1)


def test_a_repeated_record_draws_alike_in_the_interpreter_and_at_first_as_if_alone():
    def draws(indices, **options):
        with bf.Workspace(**options) as ws:
            stream = bf.stream(NUMBERS, map=lambda sample, rng: {"r": rng.random()}, indices=indices, workspace=ws)
            return next(iter(stream))["r"].tolist()

    assert draws([7, 3, 7]) == draws([7, 3, 7], optimize=False)
    assert draws([7, 3, 7])[:2] == draws([3, 7])[::-1]


def test_a_shape_that_first_varies_late_makes_every_batch_ragged():
    batches = bf.stream(NUMBERS, map=lambda sample, rng: {"x": np.zeros(2 + (sample["i"] == 30))}, batch_size=20)
    assert [type(batch["x"]) for batch in batches] == [bf.TensorList, bf.TensorList]


def test_map_may_return_the_same_array_each_time():
    scratch = np.zeros(2)

    def fill(sample, rng):
        scratch[:] = sample["x"]
        return {"y": scratch}

    (batch,) = bf.stream({"x": np.arange(5.0)}, map=fill, threads=1)
    assert batch["y"][:, 0].tolist() == [0, 1, 2, 3, 4]
