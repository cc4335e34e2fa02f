"""A published model answers in Paddle as it does in PyTorch.

minilm-outputs.npz has the tokens and the mask of two sentences, and the means of `last_hidden_state` over their tokens,
from transformers 5.27.1 on PyTorch 2.14.1.
"""

import runpy
from pathlib import Path

import numpy as np
import paddle
import pytest

import resumer
from tests.processes import ROOT


@pytest.mark.download
def test_minilm_gives_its_own_outputs():
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors"]
    folder = snapshot_download("sentence-transformers/all-MiniLM-L6-v2", allow_patterns=files)
    model = runpy.run_path(str(ROOT / "examples/bert.py"))["Bert"](folder)
    with resumer.Supervisor("run", model=model, init={"from": folder}):
        model.eval()
    expected = np.load(Path(__file__).with_name("minilm-outputs.npz"))
    vectors = model.pooled(paddle.to_tensor(expected["tokens"]), paddle.to_tensor(expected["mask"]))
    np.testing.assert_allclose(vectors.numpy(), expected["vectors"], atol=1e-5)
