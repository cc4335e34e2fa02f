"""`resumer run` on the device."""

import json

import resumer
from tests import processes
from tests.device.cards import KIND
from tests.script.running import assert_same_end, project


def test_a_script_with_workers_stops_and_resumes_exactly(with_device, tmp_path):
    def run(name, *options):
        arguments = ["run", "--run-dir", "run", "-o", "log.every=1", *options, "epochs.py", "--workers=1", "--epochs=2"]
        return processes.cli(*arguments, cwd=project(tmp_path / name), env=with_device)

    assert run("stopped", "train.time_limit=0.001 s").returncode == 75
    last, straight = run("stopped"), run("straight")
    assert last.stdout.splitlines()[-2:] == straight.stdout.splitlines()[-2:] and "warning: " not in last.stderr
    manifest = resumer.latest_checkpoint(tmp_path / "stopped/run").path / "manifest.json"
    assert json.loads(manifest.read_text())["environment"]["device"] == KIND
    assert_same_end(tmp_path / "stopped", tmp_path / "straight")
