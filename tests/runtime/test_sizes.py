"""The forms in which callers give a size."""

import numpy as np
import pytest

from loopwright_runtime.sizes import SizeRange, read_size, size_to_json


@pytest.mark.parametrize(
    "given",
    [(1, 512), [1, 512], "1..512", " 1 .. 512\r\n", range(1, 513), {"min": 1, "max": 512}, (np.int8(1), np.int64(512))],
)
def test_every_form_gives_the_same_range(given):
    assert read_size(given) == SizeRange(1, 512)
    assert size_to_json(read_size(given)) == {"min": 1, "max": 512}


@pytest.mark.parametrize("given", [7, np.int32(7), (7, 7), "7..7", {"min": 7, "max": 7, "values": [7]}])
def test_a_range_of_one_value_is_that_number(given):
    assert type(read_size(given)) is int
    assert read_size(given) == 7


def test_values_count_alike_without_weights_and_survive_json():
    assert read_size({"min": 1, "max": 9, "values": [4, 2, 4]}).weights == {2: 1, 4: 2}
    size = read_size({"min": 1, "max": 9, "values": [4, 2, 3], "weights": [0.5, 3, 0]})
    assert read_size(size_to_json(size)).weights == {2: 3, 4: 0.5}


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ((5, 2), "empty range 5..2"),
        (range(3, 3), "empty range"),
        (range(0, 9, 2), "step of 1"),
        ("1...5", "such as"),
        ("1-5", "such as"),
        ((1, 2, 3), "such as"),
        ((-1, 5), "at least 0"),
        ((1.0, 5), "whole number"),
        ((True, 5), "whole number"),
        ((1, 2**63), "past 64 bits"),
        ({"min": 1}, "fields min and max"),
        ({"min": 1, "max": 5, "value": [2]}, "fields min and max"),
        ({"min": 1, "max": 5, "values": [6]}, "6, which is outside its range 1..5"),
        ({"min": 1, "max": 5, "values": [2], "weights": [1, 2]}, "one weight for each"),
        ({"min": 1, "max": 5, "weights": [1]}, "one weight for each"),
        ({"min": 1, "max": 5, "values": [2], "weights": [float("nan")]}, "weights from 0"),
        ({"min": 1, "max": 5, "values": [2], "weights": [-1]}, "weights from 0"),
        ({"min": 1, "max": 5, "values": [2] * 1025}, "at most 1024"),
    ],
)
def test_a_bad_size_is_refused_with_the_cause(given, words):
    with pytest.raises(ValueError, match=words):
        read_size(given)
