"""What only a GPU build of Paddle answers is given here by a stand-in: these tests hold the rules, not the calls."""

import paddle
import pytest

from resumer.engine import environment
from tests.toy import train

CUDNN, EMBEDDING = "FLAGS_cudnn_deterministic", "FLAGS_embedding_deterministic"


@pytest.fixture
def gpu(monkeypatch):
    """Its flags, card and cuDNN version."""
    gpu = {CUDNN: False, EMBEDDING: 0, "FLAGS_cudnn_exhaustive_search": False, "card": "A100", "cudnn": 8902}
    usual = paddle.get_flags

    def get_flags(names):
        names = [names] if isinstance(names, str) else names
        return {name: gpu[name] if name in gpu else usual(name)[name] for name in names}

    monkeypatch.setattr(environment, "_device", lambda: "gpu")
    monkeypatch.setattr(paddle, "get_flags", get_flags)
    monkeypatch.setattr(paddle, "set_flags", gpu.update)
    monkeypatch.setattr(paddle.device, "get_cudnn_version", lambda: gpu["cudnn"])
    monkeypatch.setattr(paddle.device.cuda, "get_device_name", lambda: gpu["card"])
    return gpu


def flags_in_training(gpu, *overrides):
    seen = []

    class Noting:
        def on_step_end(self, metrics):
            seen.append((gpu[CUDNN], gpu[EMBEDDING]))

    train("run", "train.steps=1", *overrides, callbacks=[Noting()])
    return seen[0]


def test_the_flags_are_set_for_the_run_and_that_is_said(gpu, capsys):
    assert flags_in_training(gpu) == (True, 1)
    assert f"set {CUDNN} and {EMBEDDING}" in capsys.readouterr().out
    assert (gpu[CUDNN], gpu[EMBEDDING]) == (False, 0)


def test_they_are_not_set_against_the_config(gpu):
    assert flags_in_training(gpu, "train.deterministic=false") == (False, 0)


def test_the_users_own_flags_stay(gpu, monkeypatch):
    monkeypatch.setenv(CUDNN, "0")
    gpu[EMBEDDING] = 2
    assert flags_in_training(gpu) == (False, 2)


def test_a_search_for_kernels_is_not_made_to_fail(gpu, capsys):
    gpu["FLAGS_cudnn_exhaustive_search"] = True
    assert flags_in_training(gpu) == (False, 1)
    assert "convolutions may not repeat" in capsys.readouterr().err


def test_another_card_cudnn_or_flag_is_warned_of(gpu, capsys):
    train("run", stop_at=1)
    train("run", stop_at=2)
    assert "may differ" not in capsys.readouterr().err
    gpu.update(card="H100", cudnn=90100)
    train("run", "train.deterministic=false", stop_at=3)
    warnings = capsys.readouterr().err
    for change in ("card: A100 → H100", "cudnn: 8902 → 90100", f"{CUDNN}: True → False"):
        assert f"{change}; the run goes on, but its bits may differ" in warnings
