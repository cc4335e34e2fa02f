import collections
import copy
import random

import numpy as np
import paddle
from common import report


class Env:
    def __init__(self):
        self.rng = np.random.default_rng()
        self.wind = np.random.Generator(np.random.PCG64(np.random.SeedSequence()))  # as Gym makes it
        self.luck, self.noise = random.Random(), np.random.RandomState()

    def reset(self):
        self.state, self.left = self.rng.normal(size=2).astype("float32"), random.randint(3, 6)
        return self.state

    def step(self, action):
        self.state, self.left = self.state + np.float32(action - 0.5), self.left - 1
        self.state += np.float32(self.wind.random() + self.luck.random() - self.noise.rand())
        return self.state, -abs(self.state[0]), self.left == 0


env, memory, rewards = Env(), collections.deque(maxlen=50), []
net = paddle.nn.Linear(2, 2)
target = copy.deepcopy(net)
opt = paddle.optimizer.Adam(0.01, parameters=net.parameters())

for episode in range(22):
    state, done, total = env.reset(), False, 0
    while not done:
        action = random.randrange(2) if random.random() < 0.5 else int(net(paddle.to_tensor(state)).argmax())
        following, reward, done = env.step(action)
        memory.append((state, reward, following))
        state, total = following, total + reward
        if episode >= 17:
            s, r, f = (paddle.to_tensor(np.array(column)) for column in zip(*random.sample(memory, 4), strict=True))
            (net(s).max(axis=1) - r - 0.9 * target(f).max(axis=1).detach()).square().mean().backward()
            opt.step()
            opt.clear_grad()
    target.set_state_dict(net.state_dict())
    rewards.append(total)

report(net, target, rewards)
