"""An agent with an environment, a replay buffer, a target network and an optimizer, all inside plain objects."""

import copy
import random
from collections import deque, namedtuple

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn

import resumer

Transition = namedtuple("Transition", "state action reward following done")


class Corridor:
    def __init__(self):
        self.np_random = np.random.default_rng(1)

    def reset(self):
        self.place, self.moves = self.np_random.uniform(-1, 1, 2).astype("float32"), 0
        return self.place

    def step(self, action):
        self.place, self.moves = self.place + np.float32(0.2 * action - 0.1), self.moves + 1
        return self.place, -abs(float(self.place[0])), self.moves == 7


class Agent:
    def __init__(self):
        self.net = nn.Sequential(nn.Linear(2, 8), nn.ReLU(), nn.Linear(8, 2))
        self.target, self.memory, self.epsilon = copy.deepcopy(self.net), deque(maxlen=20), 1.0
        self.optimizer = paddle.optimizer.Adam(0.01, parameters=self.net.parameters())

    def act(self, state):
        self.epsilon *= 0.95
        return (
            random.randrange(2) if random.random() < self.epsilon else int(self.net(paddle.to_tensor(state)).argmax())
        )

    def learn(self):
        batch = Transition(*map(np.array, zip(*random.choices(self.memory, k=4), strict=True)))
        future = self.target(paddle.to_tensor(batch.following)).max(axis=1).numpy() * ~batch.done
        values = self.net(paddle.to_tensor(batch.state)) * F.one_hot(paddle.to_tensor(batch.action), 2)
        F.mse_loss(values.sum(axis=1), paddle.to_tensor(batch.reward + 0.9 * future, "float32")).backward()
        self.optimizer.step()
        self.optimizer.clear_grad()


def play(run_dir, stop=None):
    resumer.seed(0)
    agent, world = Agent(), Corridor()
    world.reset()
    with resumer.Supervisor(run_dir, track={"agent": agent, "world": world}, steps=40) as sv:
        while sv.global_step != stop and not sv.should_stop():
            action = agent.act(state := world.place)
            following, reward, done = world.step(action)
            agent.memory.append(Transition(state, action, reward, following, done))
            agent.learn()
            if done:
                world.reset()
                agent.target.set_state_dict(agent.net.state_dict())
            sv.step()
    return [p.numpy().tobytes() for p in (*agent.net.parameters(), *agent.target.parameters())], repr(agent.memory)


def test_it_resumes_exactly(tmp_path, capsys):
    for stop in (5, 14, 30):
        play(tmp_path / "stopped", stop)
    assert play(tmp_path / "stopped") == play(tmp_path / "straight")
    assert capsys.readouterr().err == ""
