import copy

import paddle

calls = {"steps": 0}


class AverageMeter:
    def __init__(self):
        self.sum = self.count = 0

    def update(self, value):
        self.sum += value
        self.count += 1


def make_clock():
    now = 0

    def tick():
        nonlocal now
        now += 1
        return now

    return tick


class Solver:
    total = 0

    def __init__(self, model):
        self.model, self.tick, self.best, self.bad = model, make_clock(), None, 0
        self.optimizer = paddle.optimizer.Adam(0.05, parameters=model.parameters())

    def run_epoch(self, loader, training):
        teacher, meter = copy.deepcopy(self.model), AverageMeter()
        anchor = self.model[0].weight.numpy().mean()
        self.model.train() if training else self.model.eval()
        for x, y in loader:
            loss = paddle.nn.functional.cross_entropy(self.model(x + anchor), y)
            meter.update(loss.item())
            if training:
                calls["steps"] += 1
                Solver.total += 1
                pull = (self.model(x) - teacher(x).detach()).square().mean()
                (loss + pull / self.tick() * calls["steps"] / Solver.total).backward()
                self.optimizer.step()
                self.optimizer.clear_grad()
        return meter.sum / meter.count

    def fit(self, train, valid):
        scores = []
        for epoch in range(100):
            if epoch == 1:
                self.optimizer = paddle.optimizer.Momentum(0.05, parameters=self.model.parameters())
            before = self.run_epoch(valid, False)
            scores.append(self.run_epoch(train, True) + before)
            if scores[-1] == min(scores):
                self.best = copy.deepcopy(self.model)
            self.bad += 1
            if self.bad == 4:
                return scores, epoch
        return None
