import tempfile

import pytest

from tests.workers.support import Site


@pytest.fixture
def site(tmp_path, monkeypatch):
    # The lock on the cores lies there, and tests should not wait for the machine's real jobs.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    site = Site(tmp_path)
    with site.store:
        yield site
