"""A list's samples are collated a field at a time. That gives what fetching them one by one gives, errors too."""

import collections

import numpy as np
import pytest

import blobflow as bf

USUAL = [1, 1.5, True, "é", b"a\0", [1, 2], [1.5, 2.0], [[1], [2]], np.int32(3), np.ones(2, np.int16), np.ones((2, 1))]
ODD = [None, 2**63, 2**40, [], [1], [True, False], [1, 2.5], [1, "2"], [1, None], (1, 2), np.ma.masked_all(2, np.int16)]


def outcome(source, dims):
    try:
        (batch,) = bf.stream(source, batch_size=100, fields=dims and [{"name": "x", "dims": dims, "dtype": "int32"}])
    except bf.DataError as error:
        return error.message.replace("UserList", "list")
    return batch["x"].dtype, [np.asarray(row, object).tolist() for row in batch["x"]]


@pytest.mark.parametrize("usual, dims", [*((usual, None) for usual in USUAL), ([1, 2], [-1])], ids=repr)
def test_one_odd_value_among_usual_ones(usual, dims):
    for odd in (*USUAL, *ODD, [2**40]):
        samples = [{"x": odd if i == 50 else usual} for i in range(100)]
        assert outcome(samples, dims) == outcome(collections.UserList(samples), dims), odd
