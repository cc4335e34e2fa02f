"""The same state, saved by PyTorch."""

import os
import shutil
from pathlib import Path

import torch
from torch.distributed import checkpoint

from benchmarks.measuring import Stopwatch


def saving(scratch: str, repeats: int, layers: int, width: int) -> dict[str, float]:
    folder, watch = Path(scratch), Stopwatch()
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, width)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    for _ in range(repeats + 1):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        os.sync()
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        with watch.timing("async_save durable"):
            with watch.timing("async_save held"):
                saved = checkpoint.async_save(state, checkpoint_id=folder / "async", no_dist=True)
            saved.result()
        with watch.timing("torch.save"):
            torch.save(state, folder / "state.pt")
    shutil.rmtree(folder)
    return watch.medians()
