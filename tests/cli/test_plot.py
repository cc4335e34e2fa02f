import json
import math
import shutil
import sys
from pathlib import Path

import pytest

from resumer.checkpoints.folder import RunFolder
from resumer.summaries import fonts, plotting, traces
from tests import toy
from tests.cli import seeing
from tests.cli.seeing import run


def lines(run_dirs, metric, kind):
    (axes,) = plotting.draw([traces.read(RunFolder.at(path)) for path in run_dirs], [metric]).axes
    return [line.get_xydata().tolist() for line in axes.lines if line.get_gid() == kind]


def add_row(run_dir, text):
    with (Path(run_dir) / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write(text)


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_the_suffix_chooses_the_format(undisturbed, suffix, start):
    assert "loss, lr" in run("plot", undisturbed, "--out", f"new/curves.{suffix}")
    assert Path(f"new/curves.{suffix}").read_bytes().startswith(start)


def test_both_splits_of_all_runs_share_a_chart(undisturbed):
    toy.train("other", "seed=1", stop_at=7)
    for split in ("train", "validation"):
        logged = [[[row["step"], row["loss"]] for row in toy.rows(path, split)] for path in (undisturbed, "other")]
        assert lines([undisturbed, "other"], "loss", split) == logged


def test_resumes_and_edits_are_marked_unless_a_rewind_undid_them():
    def marked():
        return [[line[0][0] for line in lines(["run"], "loss", kind)] for kind in ("resume", "edit")]

    toy.train("run", stop_at=3)
    toy.train("run", stop_at=9)
    for _ in range(2):  # the second finds it finished
        toy.train("run", "optimizer.learning_rate=0.01")
    assert marked() == [[3], [9]]
    run("rewind", "run", "--to", 9)
    toy.train("run")
    assert marked() == [[3, 9], []]


def test_a_nan_leaves_a_gap_and_a_torn_row_is_passed_over(undisturbed):
    add_row(shutil.copytree(undisturbed, "run"), '{"step": 19, "split": "train", "loss": null}\n{"step": 20, "spl')
    step, value = lines(["run"], "loss", "train")[0][-1]
    assert step == 19 and math.isnan(value)


def test_names_are_not_read_as_formulas_and_missing_glyphs_are_reported_once(undisturbed, recwarn):
    unassigned_to_fonts = "\U00016fe1"
    row = {"step": 18, "split": "validation", "$\\oops$ 准确率" + unassigned_to_fonts: 1}
    add_row(shutil.copytree(undisturbed, "_run"), json.dumps(row) + "\n")
    said = run("plot", "_run", undisturbed, "--out", "curves.png")
    assert said.count("no installed font") == bool(fonts.covering("准确率" + unassigned_to_fonts)[1])
    assert [str(warning.message) for warning in recwarn if "Glyph" in str(warning.message)] == []


def test_chinese_is_drawn_in_a_font_that_has_it(undisturbed):
    families, lacking = fonts.covering("损失")
    if lacking:
        pytest.skip("no Chinese font is installed")
    add_row(shutil.copytree(undisturbed, "run"), '{"step": 18, "split": "train", "损失": 1}\n')
    assert "warning" not in run("plot", "run", "--out", "curves.svg", "-m", "损失")
    assert len(families) == 2 and "LastResort" not in Path("curves.svg").read_text(encoding="utf-8")


def test_mistakes_write_nothing(undisturbed, monkeypatch):
    seeing.killed("empty", 1, "log.every=10")
    assert "nothing to draw" in run("plot", "empty", "--out", "out/a.png", code=1)
    assert "only loss, lr" in run("plot", undisturbed, "--out", "out/a.png", "-m", "los", code=2)
    assert "png" in run("plot", undisturbed, "--out", "out/a.txt", code=2)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib" in run("plot", undisturbed, "--out", "out/a.png", code=1)
    assert not Path("out").exists()
