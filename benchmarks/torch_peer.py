"""The state of `large_state`, saved by PyTorch at its best. It runs in a Python of its own, which has no Paddle."""

import os
import shutil
from pathlib import Path

import torch
from torch.distributed import checkpoint
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from benchmarks.measuring import Stopwatch

LAYERS, WIDTH = 20, 2048


def saving(scratch: str, repeats: int) -> dict[str, float]:
    folder, watch = Path(scratch, "torch"), Stopwatch()
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, WIDTH)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    # A stager that is kept copies into the same buffers each time. Its options are for a GPU, or for a further process.
    stager = DefaultStager(StagingOptions(False, False, False, False))
    for _ in range(repeats + 1):
        os.sync()
        with watch.timing("durable"):
            with watch.timing("held"):
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                saved = checkpoint.async_save(state, checkpoint_id=folder, no_dist=True, async_stager=stager)
            saved.result()
        shutil.rmtree(folder)
    return watch.medians()
