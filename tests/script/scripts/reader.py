import random

import numpy as np
import paddle
from common import Points, make_net, report


def load_data():
    points = Points(40)
    index = list(range(len(points)))

    def reader():
        random.shuffle(index)
        for i in index:
            yield points[i]

    return paddle.batch(paddle.reader.shuffle(reader, 12), batch_size=8)


def train(model):
    opt = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
    train_reader = load_data()
    losses = []
    for epoch_id in range(4):
        opt.set_lr(0.05 * 0.9**epoch_id)
        for batch_id, data in enumerate(train_reader()):
            if batch_id == 1:
                continue
            x = paddle.to_tensor(np.array([d[0] for d in data]))
            y = paddle.to_tensor(np.array([d[1] for d in data]))
            loss = paddle.nn.functional.cross_entropy(model(x * np.random.rand()), y)
            loss.backward()
            opt.minimize(loss)
            model.clear_gradients()
            losses.append(float(loss))
    else:
        losses.append("done")
    return losses


model = make_net()
report(train(model), model)
