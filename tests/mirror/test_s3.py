"""Against a real S3-compatible server, which each test starts on the loopback address."""

import os
import shutil
import signal
import socket
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest

from resumer.errors import StorageError
from resumer.mirror.link import Link
from tests import processes, toy
from tests.mirror.mirrors import contents, file_of, lose, rewind, set_aside, train

pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(
    not shutil.which("rclone"), reason="the S3 tests need rclone on PATH as their server (conda-forge has it)"
)

KEY, SECRET = "dummy-key", "dummy/secret"
STORED = Path("served/bucket/run")


class Server:
    def __init__(self, folder):
        self.folder = folder
        (folder / "served").mkdir()
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.url = f"s3://{KEY}:{SECRET}@bucket/run?endpoint_url={self.endpoint}"

    def start(self):
        options = ["--addr", f"127.0.0.1:{self.port}", "--auth-key", f"{KEY},{SECRET}", "--config", "", "--quiet"]
        options += ["--cache-dir", self.folder / "cache"]
        self.process = subprocess.Popen(["rclone", "serve", "s3", self.folder / "served", *options])
        processes.wait_for(self._listens)

    def _listens(self):
        assert self.process.poll() is None, "rclone did not start"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()


def environment(endpoint):
    """No file or service of the machine's may supply credentials or an endpoint."""
    return {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_MAX_ATTEMPTS": "1",
        "no_proxy": "127.0.0.1",
    }


@pytest.fixture
def server(tmp_path, monkeypatch):
    server = Server(tmp_path)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in environment(server.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    server.start()
    yield server
    server.kill()


def test_an_empty_machine_continues_from_s3(server, undisturbed):
    train("run", mirror=server.url, stop_at=6)  # the bucket does not exist yet
    lose("run")
    train("run", mirror=server.url, stop_at=14)
    assert rewind("run", "--to", 12, "--mirror", server.url).exit_code == 0
    lose("run")
    assert train("run", mirror=server.url).supervisor.resumed_from.step == 12
    toy.assert_same_run("run", undisturbed)
    assert contents(STORED / "checkpoints/step-00000018") == contents("run/checkpoints/step-00000018")
    assert set_aside(STORED) == [14]
    everything = b"".join([*contents("run").values(), *contents(STORED).values()])
    assert KEY.encode() not in everything
    assert SECRET.encode() not in everything


def test_training_goes_on_through_an_outage_and_an_empty_machine_does_not_start(server, undisturbed):
    class Outage:
        def on_step_end(self, metrics):
            if self.trainer.global_step == 5:
                processes.wait_for(file_of(STORED, 4, "manifest.json").exists)
                server.kill()
            if self.trainer.global_step == 17:
                processes.wait_for(lambda: b"cannot update the mirror" in Path("run/train.log").read_bytes())
                server.start()

    train("run", mirror=server.url, callbacks=[Outage()])
    toy.assert_same_run(STORED, undisturbed)
    server.kill()
    with pytest.raises(StorageError, match="cannot reach the mirror"):
        train("empty", mirror=server.url)


def test_a_wrong_secret_is_not_taken_for_an_empty_mirror(server):
    with pytest.raises(StorageError, match="cannot reach the mirror") as raised:
        train("run", mirror=server.url.replace(SECRET, "wrong-secret"))
    assert "wrong-secret" not in str(raised.value)


class Heavy(toy.Toy):
    """Holds enough for an upload of several parts."""

    def on_start(self):
        self.state.setdefault("ballast", np.arange(2_500_000, dtype="int64"))


def _die_in_the_upload_of_step_8(url, variables):
    os.environ.update(variables)
    write = Link.write

    def cut(chunks):
        yield next(chunks)
        yield next(chunks)
        os.kill(os.getpid(), signal.SIGKILL)

    class Linger:
        def on_step_end(self, metrics):
            if self.trainer.global_step == 7:
                processes.wait_for(file_of(STORED, 6, "manifest.json").exists)
            if self.trainer.global_step == 9:
                threading.Event().wait()

    doomed = "checkpoints/step-00000008/state.safetensors"
    Link.write = lambda link, name, chunks, size: write(link, name, cut(chunks) if name == doomed else chunks, size)
    train("run", "checkpoint.keep_last=1", mirror=url, kind=Heavy, callbacks=[Linger()])


def test_an_upload_cut_by_the_machines_death_is_passed_over(server, undisturbed):
    assert processes.call(_die_in_the_upload_of_step_8, server.url, environment(server.endpoint)) == -signal.SIGKILL
    assert file_of(STORED, 8).exists()
    assert not file_of(STORED, 8, "manifest.json").exists()
    lose("run")
    trainer = train("run", "checkpoint.keep_last=1", mirror=server.url, kind=Heavy)
    assert trainer.supervisor.resumed_from.step == 6
    assert toy.rows("run") == toy.rows(undisturbed)
    assert toy.tensor_bytes(undisturbed).items() <= toy.tensor_bytes("run").items()
    assert contents(STORED / "checkpoints") == contents("run/checkpoints")
