"""Three Programs, of which two train the same weights, each with an optimizer of its own."""

import numpy as np
import paddle
from common import report
from paddle import static

paddle.enable_static()
startup, tasks, losses = static.Program(), [], []
for name, target in (("shared", 0.0), ("shared", 1.0), ("own", 2.0)):
    with static.program_guard(program := static.Program(), startup):
        out = static.nn.fc(static.data("x", [4, 3]), 2, weight_attr=paddle.ParamAttr(name=f"{name}_weight"))
        loss = paddle.mean(paddle.square(out - target))
        paddle.optimizer.Adam(0.05).minimize(loss)
    tasks.append((program, loss))
exe = static.Executor()
exe.run(startup)
for _step in range(12):
    feed = {"x": np.random.rand(4, 3).astype("float32")}
    losses += [float(exe.run(program, feed, [loss])[0]) for program, loss in tasks]
report(losses)
