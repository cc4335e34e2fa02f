import numpy as np
import paddle
from common import report

net, seen = paddle.nn.Linear(1, 1), []
opt = paddle.optimizer.SGD(0.01, parameters=net.parameters())
for t in range(200):
    seen.append(np.random.rand())
    if t > 100 and t % 4 == 0:
        net(paddle.to_tensor([np.random.choice(seen)], "float32")).square().sum().backward()
        opt.step()
        opt.clear_grad()
report(net, seen)
