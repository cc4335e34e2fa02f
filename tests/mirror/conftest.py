import threading

import pytest

from resumer.mirror import link, uploader
from tests.mirror.mirrors import Faulty


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(link, "_PAUSES", (0.01,))
    monkeypatch.setattr(uploader, "_FIRST_PAUSE", 0.02)
    monkeypatch.setattr(uploader, "_HURRIED_PAUSE", 0.05)


@pytest.fixture
def url(tmp_path):
    """The folder `mirror`, reached through fsspec with a login."""
    return f"faulty://alice:hunter2@host{tmp_path}/mirror"


@pytest.fixture
def fault(monkeypatch):
    """`fault(function)` has it called before each operation on `url`; `fault(None)` mends the mirror."""
    monkeypatch.setattr(Faulty, "released", threading.Event())
    yield lambda before: monkeypatch.setattr(Faulty, "before", staticmethod(before or (lambda *_: None)))
    Faulty.released.set()
