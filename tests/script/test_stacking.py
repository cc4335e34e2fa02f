"""A loader without a collate function gives the batches that Paddle's default gives."""

import numpy as np
import pytest
from paddle.io.dataloader.collate import default_collate_fn

from resumer.script.batches import stacked

GRID = np.arange(24, dtype="float32").reshape(2, 3, 4)
COLUMNS = {
    "arrays": list(GRID),
    "strided": list(GRID.transpose(0, 2, 1)),
    "no dimension": [np.array(1.5, "float32"), np.array(2.5, "float32")],
    "empty": [np.zeros((0, 4), "int32")] * 2,
    "two types": [np.ones(2, "uint8"), np.ones(2, "float32")],
    "truth values": list(GRID > 3),
    "NumPy numbers": [np.int32(1), np.int32(2)],
    "whole and other numbers": [1, 2.5],
    "texts": [np.array(["a"]), np.array(["bcd"])],
    "nested": [(1, (row, 0.5)) for row in GRID],
    "dicts": [{"image": row, "label": 3} for row in GRID],
}


def described(batch):
    if isinstance(batch, dict):
        return {key: described(value) for key, value in batch.items()}
    if isinstance(batch, list):
        return [described(item) for item in batch]
    return batch.dtype, batch.shape, batch.tobytes()


@pytest.mark.parametrize("column", COLUMNS.values(), ids=COLUMNS)
def test_the_same_arrays(column):
    for samples in (column, [(item, 7) for item in column]):
        assert described(stacked(samples)) == described(default_collate_fn(samples))


@pytest.mark.parametrize("samples", [[(np.ones(2), 1), (np.ones(3), 1)], [(1, 2), (1,)], [(None,), (None,)]])
def test_the_same_errors(samples):
    with pytest.raises((ValueError, RuntimeError, TypeError)) as theirs:
        default_collate_fn(samples)
    with pytest.raises(theirs.type) as ours:
        stacked(samples)
    assert str(ours.value) == str(theirs.value)
