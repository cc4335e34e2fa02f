"""Weights that outlive their layer, plain tensors that are trained, and a list that grows while it is read."""

import copy
import random

import paddle
from common import make_net, report

net, prompt, scale = make_net(), paddle.randn([8, 4]), paddle.ones([4])
prompt.stop_gradient = scale.stop_gradient = False
for _round in range(2):
    results = []
    for _client in range(3):
        local, sizes = copy.deepcopy(net), [1.0]
        opt = paddle.optimizer.Momentum(0.05, parameters=[*local.parameters(), prompt])
        for size in sizes:
            local(prompt * scale * size).square().mean().backward()
            opt.step()
            opt.clear_grad()
            sizes += [random.random()] if len(sizes) < 3 else []
        results.append(local.state_dict())
    net.set_state_dict({name: sum(result[name] for result in results) / 3 for name in results[0]})
    scale.set_value(scale - 0.01 * scale.grad)
report(net, prompt.tolist(), scale.tolist())
