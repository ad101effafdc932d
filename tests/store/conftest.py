import pytest

from tests.store.support import OPERATOR


@pytest.fixture
def store(store):
    store.operators.add(OPERATOR)
    return store
