"""Paddle's suites, as their wheels have them, end with the same bits however they are stopped."""

import shutil
from pathlib import Path

import pytest

from tests import processes
from tests.script.running import assert_same_end, command
from tests.suites import pictures

pytestmark = pytest.mark.suites

SUITES = {
    "PaddleSeg": "--include paddleseg.core segment.py {workers}",
    "PaddleDetection": "--include ppdet.engine --include ppdet.data.reader detect.py {workers}",
    "PaddleOCR": "--include tools recognize.py -c recognize.yml -o Train.loader.num_workers={workers}",
    "PaddleNLP": "--include paddlenlp.trainer classify_text.py {workers}",
}


@pytest.fixture(autouse=True)
def _offline_and_on_one_thread(monkeypatch):
    for name in ("NO_ALBUMENTATIONS_UPDATE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "OMP_NUM_THREADS"):
        monkeypatch.setenv(name, "1")


def starter(folder, words):
    shutil.copytree(Path(__file__).with_name("project"), folder)
    pictures.write(folder / "data")
    options = ["--run-dir", "run", "-o", "checkpoint.every=2", "log.every=1"]
    return lambda **disturbance: command(folder, "run", *options, *words, **disturbance)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("suite", SUITES)
def test_a_stop_and_a_kill_change_nothing(tmp_path, suite, workers):
    words = SUITES[suite].format(workers=workers).split()
    straight = starter(tmp_path / "straight", words)()
    assert (straight.code, straight.warnings) == (0, []), straight.err
    start = starter(tmp_path / "disturbed", words)
    starts = [start(at=5), start(at=6, number=processes.KILL), start(), start()]
    assert [(each.code, each.warnings) for each in starts] == [(143, []), (-9, []), (0, []), (0, [])]
    edits = {line.split()[1] for each in starts for line in each.out.splitlines() if line.startswith("  edited ")}
    assert edits <= {"arguments.logging_dir:"}  # which has the time in it
    assert starts[2].passes < straight.passes - 5 and starts[3].passes == 0
    assert_same_end(tmp_path / "disturbed", tmp_path / "straight")
