import argparse
import time

import numpy as np
import paddle
import paddle.nn.functional as F
from common import Points, make_net, report
from tqdm import tqdm

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--lr", type=float, default=0.05)
parser.add_argument("--width", type=int, default=8)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
paddle.seed(args.seed)

loader = paddle.io.DataLoader(Points(40), batch_size=8, shuffle=True, num_workers=args.workers)
valid = paddle.io.DataLoader(Points(16), batch_size=8)
net = make_net(args.width)
schedule = paddle.optimizer.lr.CosineAnnealingDecay(args.lr, T_max=30)
opt = paddle.optimizer.AdamW(schedule, parameters=net.parameters())
scaler = paddle.amp.GradScaler(enable=False)
metric = paddle.metric.Accuracy()
history, best, began = [], float("inf"), time.time()
paddle.save(net.state_dict(), "best.pdparams")

for epoch in range(args.epochs):
    net.train()
    running = 0.0
    for i, (x, y) in enumerate(tqdm(loader(), disable=True)):
        logits = net(x)
        loss = F.cross_entropy(logits, y)
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        opt.clear_grad()
        schedule.step()
        metric.update(metric.compute(logits, y))
        running += loss.item() / (i + 1)
    net.eval()
    score = np.mean([F.cross_entropy(net(x), y).item() for x, y in valid])
    history.append((epoch, running, score, metric.accumulate()))
    metric.reset()
    if score < best:
        best = score
        paddle.save(net.state_dict(), "best.pdparams")

report(net, history, best, loss.item())
