import sys

import paddle
from common import Points, make_net, report

ITERS = int(sys.argv[1]) if len(sys.argv) > 1 else 18
loader = paddle.io.DataLoader(Points(40), batch_size=8, shuffle=True, drop_last=True)
model = make_net()
opt = paddle.optimizer.Adam(0.02, parameters=model.parameters())


def main():
    global done
    it = 0
    while it < ITERS:
        for x, y in loader:
            it += 1
            if it > ITERS:
                break
            (paddle.nn.functional.cross_entropy(model(x), y) / 2).backward()
            if it % 2 == 0:
                opt.step()
                opt.clear_grad()
            done = it


main()
report(model, done)
