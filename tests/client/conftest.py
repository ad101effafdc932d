import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test has its own database and its own current folder."""
    monkeypatch.setenv("LOOPWRIGHT_HOME", str(tmp_path / "home"))
    for name in ("LOOPWRIGHT_DATABASE_URL", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    return tmp_path / "home"
