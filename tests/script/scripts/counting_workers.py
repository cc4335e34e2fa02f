import os

import paddle
from common import Points, make_net, report

MAIN_PID = os.getpid()  # differs at each start, and is no edit


class Harder(Points):
    """Its noise grows with the samples that it has loaded, which only its workers' copies know."""

    def __init__(self, count):
        super().__init__(count)
        self.loaded = 0

    def __getitem__(self, i):
        self.loaded += 1
        x, y = super().__getitem__(i)
        return x * (1 + self.loaded / 50), y


loader = paddle.io.DataLoader(Harder(56), batch_size=8, shuffle=True, num_workers=2)
model = make_net()
opt = paddle.optimizer.SGD(0.1, parameters=model.parameters())
for _ in range(3):
    for x, y in loader:
        paddle.nn.functional.cross_entropy(model(x), y).backward()
        opt.step()
        opt.clear_grad()

report(model)
