"""Your own loop under a Supervisor: fits a sine wave. Stop it, and run it again.

python examples/regression.py
"""

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer

STEPS = 1500


def main(run_dir="runs/regression"):
    resumer.seed(0)  # so that the data and the first weights repeat too
    x = np.random.uniform(-3, 3, (2000, 1)).astype("float32")
    y = np.sin(2 * x) + np.random.normal(0, 0.1, x.shape).astype("float32")
    grid = paddle.linspace(-3, 3, 200).unsqueeze(1)

    model = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    schedule = paddle.optimizer.lr.CosineAnnealingDecay(1e-2, T_max=STEPS)
    optimizer = paddle.optimizer.Adam(schedule, parameters=model.parameters())

    with resumer.Supervisor(run_dir, model=model, optimizer=optimizer, steps=STEPS) as sv:
        for inputs, targets in sv.batches((x, y), batch_size=64):
            loss = F.mse_loss(model(inputs), targets)
            sv.minimize(loss)
            sv.step(loss=loss)
            if sv.every(250):
                sv.log("validation", loss=F.mse_loss(model(grid), paddle.sin(2 * grid)))


if __name__ == "__main__":
    main()
