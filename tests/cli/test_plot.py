import json
import math
import random
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from resumer.metrics.plotting import axes, rendering, svg
from tests import toy
from tests.cli import seeing
from tests.cli.seeing import run

RARE = "\U00030001"  # an ideograph that not even Noto has


def of_class(root, name):
    return root.findall(f".//*[@class='{name}']")


def picture(*args):
    run("plot", *args, "--out", "read.svg")
    return ElementTree.parse("read.svg").getroot()


def read_off(chart, kind):
    """The strokes of a kind as (step, value), read off against the axes' labels as a person would."""

    def scale(name, coordinate, shift):
        first, *_, last = of_class(chart, name)
        (a, at_a), (b, at_b) = ((float(t.text.replace(",", "")), float(t.get(coordinate))) for t in (first, last))
        return lambda place: a + (float(place) + shift - at_a) * (b - a) / (at_b - at_a)

    step, value = scale("step", "x", 0), scale("value", "y", 0.35 * svg.FONT_SIZE)
    strokes = [stroke for path in of_class(chart, kind) for stroke in path.get("d").split("M")[1:]]
    return [[(step(x), value(y)) for x, y in (point.split(",") for point in stroke.split())] for stroke in strokes]


def near(points, tolerance=2e-3):
    return [pytest.approx(point, abs=tolerance) for point in points]


def logged(rows):
    """A run folder with just these rows of training."""
    Path("run").mkdir()
    Path("run/run.json").write_text('{"run_id": "a"}')
    add_row("run", "".join(json.dumps({"split": "train", **row}) + "\n" for row in rows))
    return "run"


def add_row(run_dir, text):
    with (Path(run_dir) / "metrics.jsonl").open("a", encoding="utf-8") as file:
        file.write(text)


@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_the_suffix_chooses_the_format(undisturbed, suffix, start):
    assert "loss, lr" in run("plot", undisturbed, "--out", f"new/curves.{suffix}")
    assert Path(f"new/curves.{suffix}").read_bytes().startswith(start)


@pytest.mark.parametrize(("suffix", "kind"), [("png", "PNG"), ("jpg", "JPEG"), ("jpeg", "JPEG"), ("webp", "WEBP")])
def test_pixels_show_the_curves_on_white(undisturbed, suffix, kind):
    run("plot", undisturbed, "--out", f"curves.{suffix}")
    with Image.open(f"curves.{suffix}") as image:
        counts = image.convert("RGB").getcolors(2**24)
        assert image.format == kind and max(counts)[1] == (255, 255, 255)
    assert sum(count for count, colour in counts if math.dist(colour, (255, 127, 14)) < 40) > 200  # validation


def test_both_splits_of_all_runs_share_a_chart(undisturbed):
    toy.train("other", "seed=1", stop_at=7)
    charts = of_class(picture(undisturbed, "other"), "chart")
    assert [title.text for chart in charts for title in of_class(chart, "title")] == ["loss", "lr"]
    for split in ("train", "validation"):
        rows = [[(row["step"], row["loss"]) for row in toy.rows(path, split)] for path in (undisturbed, "other")]
        assert read_off(charts[0], split) == list(map(near, rows))


def test_resumes_and_edits_are_marked_unless_a_rewind_undid_them():
    def marked():
        root = picture("run", "-m", "loss")
        (chart,) = of_class(root, "chart")
        steps = [[round(line[0][0], 2) for line in read_off(chart, kind)] for kind in ("resume", "edit")]
        return [*steps, [note.text for note in of_class(root, "note")]]

    toy.train("run", "log.every=6", stop_at=3)  # before the first row
    toy.train("run", "log.every=6", stop_at=9)
    for _ in range(2):  # the second finds it finished
        toy.train("run", "log.every=6", "optimizer.learning_rate=0.01")
    assert marked() == [[3], [9], ["step 9: optimizer.learning_rate: 0.02 → 0.01"]]
    run("rewind", "run", "--to", 9)
    toy.train("run", "log.every=6")
    assert marked() == [[3, 9], [], []]


def test_a_nan_leaves_a_gap_and_a_torn_row_is_passed_over():
    values = [4, 3, None, 2, math.inf, 1, 0]
    add_row(logged({"step": step, "loss": value} for step, value in enumerate(values, 1)), '{"step": 20, "spl')
    (chart,) = of_class(picture("run"), "chart")
    assert read_off(chart, "train") == [near([(1, 4), (2, 3)]), near([(4, 2)]), near([(6, 1), (7, 0)])]
    assert len(chart.findall("{*}circle")) == 1


def test_a_long_curve_keeps_its_spikes_and_its_gaps():
    def loss(step):
        return None if 6000 < step < 7000 else {1234: 9, 8765: -5}.get(step, step % 2)

    (chart,) = of_class(picture(logged({"step": step, "loss": loss(step)} for step in range(1, 10001))), "chart")
    before, after = read_off(chart, "train")
    assert len(before + after) <= 300 and (before[-1][0], after[0][0]) == pytest.approx((6000, 7000), abs=36)
    assert all(0.25 < mean < 0.8 for _, mean in before + after)
    ends = sorted((value, step) for stroke in read_off(chart, "range") for step, value in stroke)
    assert [round(value, 2) for value, _ in (*ends[:2], *ends[-2:])] == [-5, 0, 1, 9]
    assert (ends[0][1], ends[-1][1]) == pytest.approx((8765, 1234), abs=20)


@pytest.mark.parametrize("values", [[0], [None] * 2, [5e-324, 0], [1.7e308, -1.7e308], [1.7e308] * 700])
def test_any_values_can_be_drawn(values):
    (chart,) = of_class(picture(logged({"step": step, "x": x} for step, x in enumerate(values, 1))), "chart")
    assert not re.search("nan|inf", of_class(chart, "train")[0].get("d"))
    assert of_class(chart, "step") and len(of_class(chart, "value")) >= 3


def test_an_axis_holds_its_range_and_each_label_is_its_ticks_value():
    rng = random.Random(0)
    for _ in range(2000):
        least = rng.choice([0, 1, -1]) * 10 ** rng.uniform(-40, 40)
        most = least + rng.choice([0, abs(least) or 1]) * 10 ** rng.uniform(-17, 5)
        first = rng.randrange(10 ** rng.randrange(10))
        last = first + rng.randrange(4, 10 ** rng.randrange(1, 10))
        for axis, ends in ((axes.of_values(least, most), (least, most)), (axes.of_steps(first, last), (first, last))):
            assert 0 < axis.share(ends[0]) <= axis.share(ends[1]) < 1
            assert 3 <= len(axis.ticks) <= 9
            assert [float(label.replace(",", "")) for label in axis.ticks.values()] == list(axis.ticks)


def test_any_name_can_be_drawn():
    row = {"step": 1, "$a$ <b> & 'c'": 1, "a\x00\nb": 1, "x" * 50 + "-" * 200 + "y" * 50: 1}
    *titles, long = (title.text for title in of_class(picture(logged([row])), "title"))
    assert titles == ["$a$ <b> & 'c'", "a□ b"]
    assert long.strip("xy") == "…" and svg.width(long, 14) < 460
    assert b">caf" in svg.text("caf\udce9", 0, 0).encode()  # a folder's name need not be valid Unicode


def test_a_note_is_wrapped_whole():
    note = "params.note: null → " + "把学习率调低" * 20 + "; train.epochs: 5 → 10" * 5
    lines = list(svg.wrapped(note, 300))
    assert max(map(svg.width, lines)) <= 300 and "".join(lines).replace(" ", "") == note.replace(" ", "")


def test_a_character_that_no_font_has_is_reported_once():
    said = run("plot", logged([{"step": 1, f"a{RARE}": 1, f"→{RARE}": 1}]), "--out", "curves.png")
    assert said.count(f"no installed font has {RARE},") == 1
    assert "warning" not in run("plot", "run", "--out", "curves.svg")


def test_of_many_ideographs_just_those_are_reported_that_are_lacking():
    def lacking(label):
        return rendering.render(svg.document(20, 20, svg.text(label, 0, 10)), "png").lacking

    label = "把学习率调低了一些看验证集上的损失是否还会继续下降" + RARE
    assert lacking(label) == "".join(map(lacking, sorted(label))) != ""


def test_chinese_is_drawn_in_a_font_that_has_it():
    def look_of(label):
        return rendering.render(svg.document(60, 20, svg.text(label, 0, 10)), "png")

    if look_of("损失").lacking:
        pytest.skip("no Chinese font is installed")
    for before in ("", RARE):
        assert look_of(before + "损失").content != look_of(before + "失损").content  # as two boxes would be


def test_mistakes_write_nothing(undisturbed, monkeypatch):
    seeing.killed("empty", 1, "log.every=10")
    assert "nothing to draw" in run("plot", "empty", "--out", "out/a.png", code=1)
    assert "only loss, lr" in run("plot", undisturbed, "--out", "out/a.png", "-m", "los", code=2)
    assert "png" in run("plot", undisturbed, "--out", "out/a.txt", code=2)
    monkeypatch.setitem(sys.modules, "vl_convert", None)
    assert "pip install vl-convert-python" in run("plot", undisturbed, "--out", "out/a.png", code=1)
    assert not Path("out").exists()
    assert "wrote" in run("plot", undisturbed, "--out", "a.svg")
