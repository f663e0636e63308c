import tempfile

import pytest

from tests.data.support import write_numbers
from trainwright.storage import stores


@pytest.fixture(autouse=True)
def isolated(tmp_path_factory, monkeypatch):
    scratch = str(tmp_path_factory.mktemp("scratch"))
    monkeypatch.setenv("TMPDIR", scratch)
    monkeypatch.setattr(tempfile, "tempdir", scratch)
    monkeypatch.setattr(stores, "FIRST_PAUSE", 0.001)
    monkeypatch.setattr(stores, "LONGEST_PAUSE", 0.002)
    for name in ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def hundred(tmp_path):
    """Samples 0 to 99, in five shards."""
    return write_numbers(tmp_path / "hundred")
