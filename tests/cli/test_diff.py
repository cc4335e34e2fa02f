import tracemalloc

import numpy as np
import paddle
import pytest

import resumer
from tests import toy
from tests.cli.seeing import answer, run


def test_equal_tensors_are_identical_whatever_the_settings(undisturbed):
    toy.train("other", "log.every=2", stop_at=7)
    toy.train("other", "log.every=2")
    text = run("diff", undisturbed, "other")
    assert "log.every: 1 step → 2 steps" in text and "identical" in text


def test_each_tensor_comes_with_its_largest_difference(undisturbed):
    toy.train("other", "seed=1")
    found = answer("diff", undisturbed, "other", code=1)
    a, b = (resumer.read_checkpoint(path).tensors for path in (undisturbed, "other"))
    gaps = {name: np.abs(a[name].astype("float64") - b[name]).max() for name in a}
    assert {one["name"]: one["largest"] for one in found["tensors"]} == {n: gap for n, gap in gaps.items() if gap}
    assert found["settings"] == {"seed": {"a": 0, "b": 1}}


def test_missing_tensors_and_other_forms_are_told_apart():
    np.savez("a.npz", gone=np.ones(1), shape=np.ones((2, 3)), kind=np.ones(1, "float32"))
    np.savez("b.npz", new=np.ones(1), shape=np.ones((3, 2)), kind=np.ones(1, "float16"))
    lines = {" ".join(line.split()) for line in run("diff", "a.npz", "b.npz", code=1).splitlines()}
    assert {
        "gone only in A float64 [1]",
        "new only in B float64 [1]",
        "shape another shape float64 [2, 3] → float64 [3, 2]",
        "kind another dtype float32 [1] → float16 [1]",
    } <= lines


@pytest.mark.parametrize(
    ("a", "b", "largest"),
    [
        (0.0, -0.0, 0),
        ([np.nan, 1.0], [np.nan, 3.0], 2),
        ([np.nan], [1.0], None),
        ([2**62], [2**62 + 1], 1),
        (np.int8([-128]), np.int8([127]), 255),
        ([True], [False], 1),
        ([3 + 4j], [0j], 5),
    ],
)
def test_equal_means_equal_bits(a, b, largest):
    np.savez("a.npz", x=a, empty=np.ones(0))
    np.savez("b.npz", x=b, empty=np.ones(0))
    assert answer("diff", "a.npz", "a.npz")["identical"]
    (found,) = answer("diff", "a.npz", "b.npz", code=1)["tensors"]
    assert (found["differing"], found["largest"]) == (1, largest)


def test_bfloat16_is_compared_as_numbers():
    for name, value in (("a", 1.0), ("b", 1.5)):
        paddle.save({"w": paddle.full([2], value).astype("bfloat16")}, f"{name}.pdparams")
    assert answer("diff", "a.pdparams", "b.pdparams", code=1)["tensors"][0]["largest"] == 0.5


def test_a_run_is_compared_with_another_tools_file_by_its_weights():
    paddle.save(toy.train("run", stop_at=2).model.state_dict(), "model.pdparams")
    assert "only the model's weights" in run("diff", "run", "model.pdparams")


def test_only_a_pair_of_tensors_is_in_memory_at_a_time():
    for name in "ab":
        model = paddle.nn.Sequential(*(paddle.nn.Linear(256, 256) for _ in range(64)))
        with resumer.Supervisor(name, model=model, steps=1) as sv:
            while not sv.should_stop():
                sv.step()
    tracemalloc.start()
    try:
        run("diff", "a", "b", code=1)
        assert tracemalloc.get_traced_memory()[1] < 64 * 256 * 256 * 4 / 2
    finally:
        tracemalloc.stop()


def test_the_verdict_comes_first_and_only_the_largest_differences_follow():
    np.savez("a.npz", **{f"w{n}": np.zeros(1) for n in range(700)}, gone=np.ones(1))
    np.savez("b.npz", **{f"w{n}": np.full(1, n + 1.0) for n in range(700)})
    lines = run("diff", "a.npz", "b.npz", code=1).splitlines()
    assert lines[0] == "different: 701 of 701 tensors; the largest difference is 700, in w699"
    assert [line.split()[0] for line in lines[5:]] == ["gone", *(f"w{n}" for n in range(699, 690, -1)), "(691"]
    assert len(run("diff", "a.npz", "b.npz", "--all", code=1).splitlines()) == 5 + 701
    assert run("diff", "a.npz", "a.npz").startswith("identical")
