import os
import threading

import pytest

from resumer.mirror import link, uploader
from tests.mirror import servers
from tests.mirror.machines import Machine
from tests.mirror.mirrors import Faulty


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(link, "_PAUSES", (0.01,))
    monkeypatch.setattr(uploader, "_FIRST_PAUSE", 0.02)
    monkeypatch.setattr(uploader, "_HURRIED_PAUSE", 0.05)


@pytest.fixture
def url(tmp_path):
    """The folder `mirror`, reached through fsspec with a login."""
    return f"faulty://alice:hunter2@host/{tmp_path.as_posix()}/mirror"


@pytest.fixture
def machines(url):
    machines = [Machine(name, url) for name in "ab"]
    yield machines
    for machine in machines:
        machine.kill()


@pytest.fixture
def fault(monkeypatch):
    """`fault(function)` has it called before each operation on `url`; `fault(None)` mends the mirror."""
    monkeypatch.setattr(Faulty, "released", threading.Event())
    yield lambda before: monkeypatch.setattr(Faulty, "before", staticmethod(before or (lambda *_: None)))
    Faulty.released.set()


def _point_at(server, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in servers.environment(server.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = servers.Rclone(tmp_path)
    _point_at(server, monkeypatch)
    server.start()
    yield server
    server.kill()


@pytest.fixture(scope="session")
def _seaweedfs(tmp_path_factory):
    server = servers.SeaweedFS(tmp_path_factory.mktemp("seaweedfs"))
    server.start()
    yield server
    server.kill()


@pytest.fixture
def strict_server(_seaweedfs, monkeypatch):
    _point_at(_seaweedfs, monkeypatch)
    _seaweedfs.client().makedirs("bucket", exist_ok=True)
    return _seaweedfs
