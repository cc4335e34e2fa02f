"""A static Program around Executor.run: a linear classifier of the handwritten digits.

python examples/static_graph.py
"""

import paddle
import paddle.nn.functional as F
from sklearn.datasets import load_digits

import resumer


def main(run_dir="runs/static_graph"):
    paddle.enable_static()
    resumer.seed(0)
    images, labels = load_digits(return_X_y=True)

    program, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, startup):
        x, y = paddle.static.data("x", [None, 64], "float32"), paddle.static.data("y", [None], "int64")
        loss = F.cross_entropy(paddle.static.nn.fc(F.dropout(x, 0.1), 10), y)
        paddle.optimizer.Momentum(paddle.optimizer.lr.StepDecay(0.1, step_size=300)).minimize(loss)

    executor = paddle.static.Executor()
    executor.run(startup)  # first: the Supervisor restores over what this has initialised

    with resumer.Supervisor(run_dir, program=program, epochs=10) as sv:
        for batch_x, batch_y in sv.batches((images.astype("float32") / 16, labels.astype("int64")), batch_size=32):
            (value,) = executor.run(program, feed={"x": batch_x, "y": batch_y}, fetch_list=[loss])
            sv.step(loss=value)


if __name__ == "__main__":
    main()
