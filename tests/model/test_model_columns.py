"""A model that is called on a table's batch, as Ray does."""

from pathlib import Path

import numpy as np
import pytest

import blobflow as bf

PADDLE = Path(__file__).parents[1] / "data" / "paddle"
X = np.random.default_rng(0).random((3, 4, 5), np.float32)


def objects(rows):
    return np.fromiter(rows, object, len(rows))


@pytest.fixture(scope="module")
def model():
    return bf.Model(PADDLE / "mlp")


@pytest.mark.parametrize(
    ("batch", "columns", "kept"),
    [
        ({"x": X, "image": np.arange(3)}, None, "image"),
        ({"image": X, "label": np.arange(3)}, None, "label"),
        ({"data": objects(X), "_index": np.arange(3)}, None, "_index"),
        ({"a": X, "x": np.arange(3)}, {"x": "a"}, "x"),
    ],
)
def test_results_take_the_place_of_the_input(model, batch, columns, kept):
    np.testing.assert_equal(model(batch, columns), {kept: np.arange(3)} | model.run({"x": X}))


@pytest.mark.parametrize("lengths", [(3, 5, 4), (4, 4, 4)])
def test_sequences_are_fed_and_given_record_by_record(lengths):
    model, rng = bf.Model(PADDLE / "lod_text_cnn"), np.random.default_rng(0)
    texts, offsets = [rng.integers(0, 20, (n, 1)) for n in lengths], np.cumsum([0, *lengths])
    for_each, for_words = model.run({"words": np.concatenate(texts)}, {"words": [offsets]}).values()
    for column in (objects(texts), np.stack(texts) if len(set(lengths)) == 1 else bf.TensorList.of(texts)):
        first, second = model({"words": column}).values()
        np.testing.assert_equal([first, list(second)], [for_each, np.split(for_words, offsets[1:-1])])


def test_what_would_misplace_a_result_is_refused(model):
    output, weight = next(iter(model.outputs)), next(name for name, p in model.params.items() if len(p) != 3)
    for batch, keywords, message in [
        ({"a": X, "b": X}, {}, 'no column "x"(?s:.*)one of a, b with columns='),
        ({"x": X, output: X}, {}, "would replace the column"),
        ({"x": X}, {"fetch": [weight]}, "no row for each of the 3 records"),
        ({"x": objects([X[0], X[1, :2]])}, {}, "takes rows of one shape"),
        (X, {}, "a dict of columns"),
    ]:
        with pytest.raises(bf.NetError, match=message):
            model(batch, **keywords)
