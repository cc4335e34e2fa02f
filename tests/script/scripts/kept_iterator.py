import itertools
import sys

import numpy as np
import paddle
from common import Points, make_net, report


def forever(loader):
    while True:
        yield from loader


def noise():
    scale = 1.0
    while True:
        scale *= 0.9
        yield np.random.randn() * scale


data = Points(56)
sampler = paddle.io.DistributedBatchSampler(data, batch_size=8, shuffle=True)
labelled = paddle.io.DataLoader(data, batch_sampler=sampler)
unlabelled = forever(paddle.io.DataLoader(Points(24), batch_size=8, shuffle=True))
cached = itertools.cycle(paddle.io.DataLoader(Points(16), batch_size=8, shuffle=True))
batches, jitter = iter(labelled), noise()
model = make_net()
opt = paddle.optimizer.RMSProp(0.01, parameters=model.parameters())
steps = int(sys.argv[1]) if len(sys.argv) > 1 else 18

for step, (u, _) in enumerate(unlabelled, 1):
    try:
        x, y = next(batches)
    except StopIteration:
        batches = iter(labelled)
        x, y = next(batches)
    loss = paddle.nn.functional.cross_entropy(model(x + next(jitter)), y) + model(u + next(cached)[0]).square().mean()
    loss.backward()
    opt.step()
    opt.clear_grad()
    if step >= steps:
        break

report(model, step)
