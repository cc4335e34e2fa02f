"""On real FUSE mounts of a bucket, which a server on the loopback address holds."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import resumer
from tests import processes, toy
from tests.mirror import servers
from tests.mirror.mirrors import lose, set_aside, train
from tests.runfolder.test_disk_faults import rewind

pytestmark = pytest.mark.mount


def s3fs(server):
    Path("keys").write_text(f"{servers.KEY}:{servers.SECRET}")
    Path("keys").chmod(0o600)
    options = f"url={server.endpoint},use_path_request_style,passwd_file={Path('keys').absolute()},listobjectsv2"
    return ["s3fs", "bucket", "mount", "-f", "-o", options]


def rclone(server, cache="writes"):
    remote = f":s3,provider=Other,endpoint='{server.endpoint}',env_auth=false,directory_markers:bucket"
    keys = ["--s3-access-key-id", servers.KEY, "--s3-secret-access-key", servers.SECRET]
    return ["rclone", "mount", remote, "mount", *keys, "--config", "", "--cache-dir", "vfs", "--vfs-cache-mode", cache]


@pytest.fixture
def mount(strict_server):
    if not (os.access("/dev/fuse", os.W_OK) and shutil.which("fusermount3")):
        pytest.skip("this test needs FUSE")
    started = []

    def start(program, **options):
        if not shutil.which(program.__name__):
            pytest.skip(f"this test needs {program.__name__} on PATH; .ci/run installs it")
        Path("mount").mkdir()
        environment = {"PATH": os.environ["PATH"], "HOME": os.getcwd(), **servers.environment(strict_server.endpoint)}
        command = program(strict_server, **options)
        started.append(process := subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        processes.wait_for(lambda: os.path.ismount("mount") or process.poll() is not None)
        assert process.poll() is None

    yield start
    for process in started:
        subprocess.run(["fusermount3", "-uz", "mount"])
        process.kill()
        process.wait()


@pytest.mark.parametrize("program", [s3fs, rclone])
def test_a_run_folder(mount, undisturbed, program):
    mount(program)
    run = f"mount/{program.__name__}"
    toy.train(run, stop_at=6)
    toy.train(run, stop_at=9)
    rewind(run, 8)
    assert toy.train(run).supervisor.resumed_from.step == 8
    toy.assert_same_run(run, undisturbed)
    assert (toy.saved_steps(run), set_aside(run)) == ([12, 16, 18], [9])


def test_a_mirror(mount, undisturbed):
    mount(rclone)
    train("run", mirror="mount/mirror", stop_at=9)
    lose("run")
    assert train("run", mirror="mount/mirror").supervisor.resumed_from.step == 9
    toy.assert_same_run("mount/mirror", undisturbed)


def test_a_mount_that_can_only_write_a_file_once_is_refused_before_training(mount):
    mount(rclone, cache="off")
    trainer = toy.Toy(toy.config("mount/refused"))
    with pytest.raises(resumer.StorageError, match=r"cannot keep a run in mount/refused: .* append"):
        trainer.run()
    assert trainer.seen == []
