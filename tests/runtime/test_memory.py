import weakref

import numpy as np
import pytest

from loopwright_runtime.memory import POINTERS, Recycler, size_class


def test_the_pointer_of_an_array_is_read_rightly():
    base = np.arange(100.0)
    for array in (base, base[3:], base.view(np.uint8)[5:], np.zeros(()), np.frombuffer(b"abcd", np.uint8)):
        assert POINTERS[id(array) >> 3] == array.ctypes.data


def test_size_classes_cover_and_waste_little():
    assert size_class(0) == 0
    for size in (1, 63, 64, 65, 1000, 4097, 10**6, 2**30 + 1):
        assert size <= size_class(size) <= size * 1.125 + 63
        assert size_class(size) % 64 == 0


@pytest.mark.parametrize(
    "derive",
    [lambda a: a, lambda a: a[3:].T, memoryview, lambda a: np.asarray(memoryview(a)), lambda a: a.ctypes, iter],
)
def test_a_block_is_used_again_only_when_nothing_refers_to_it(derive):
    recycler = Recycler(1 << 20)
    owner, offset, address = recycler.take(4096)
    assert address % 64 == 0
    derived = derive(np.ndarray((32, 32), np.float32, owner, offset))
    del owner
    assert recycler.take(4096)[2] != address
    del derived
    assert recycler.take(4096)[2] == address


def test_only_the_capacity_is_kept():
    recycler = Recycler(10_000)
    owners = [weakref.ref(recycler.take(size)[0]) for size in (4096, 2048, 3072, 1024, 16384)]
    assert [owner() is not None for owner in owners] == [False, True, True, True, False]
