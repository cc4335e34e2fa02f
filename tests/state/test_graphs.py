"""Random graphs of objects, changed at random steps and stopped at random steps, end as if never stopped."""

import array
import dataclasses
import datetime
import enum
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from fractions import Fraction
from pathlib import PurePosixPath
from types import SimpleNamespace

import numpy as np
import paddle
import pytest

import resumer

Colour = enum.Enum("Colour", "RED GREEN")
Pair = namedtuple("Pair", "first second")


class Plain:
    pass


class Slotted:
    __slots__ = ("a", "b", "c")


class Listing(list):
    pass


@dataclasses.dataclass(eq=False)
class Data:
    a: object = None


RECORDS = (Plain, Slotted, Data, SimpleNamespace)
SEQUENCES, MAPPINGS = (list, Listing, deque), (dict, OrderedDict, defaultdict, Counter)


def atom(rng):
    n = rng.randrange(5)
    native = [None, n, n / 3, -0.0, float("nan"), True, f"é{n}", b"\0" * n, 2**70 + n, np.float32(n / 3), np.int8(n)]
    others = [Colour.RED, PurePosixPath(f"a/{n}"), Fraction(n, 7), (n, "a"), range(n), datetime.date(2000, 1, n + 1)]
    return rng.choice([*native, *others, "$"])


def key(rng):
    return rng.choice([0, 1, "a", "$", "1", (1, 2), None, Colour.GREEN, 2**40, 0.5])


def fresh(rng, known):
    def member():
        return rng.choice(known) if known and rng.random() < 0.6 else atom(rng)

    def chain():
        head = member()
        for _ in range(60):
            head = Data(head)
        return head

    makers = [
        *RECORDS, list, Listing, dict, OrderedDict, Counter, set, chain,
        lambda: deque(maxlen=3), lambda: defaultdict(list), lambda: bytearray(3), lambda: array.array("d", [1]),
        lambda: np.zeros(3, rng.choice(["f4", "i8", "?", ">i2", "M8[s]"])), lambda: np.zeros((2, 2), order="F"),
        lambda: np.array([None, None]), lambda: paddle.zeros([2]),
        lambda: np.random.default_rng(rng.randrange(9)), lambda: random.Random(rng.randrange(9)),
        lambda: (member(), member()), lambda: Pair(member(), member()), lambda: frozenset([key(rng)]),
        lambda: [rng.choice([member, member, Plain, lambda: np.ones(2), lambda: (member(),)])() for _ in range(1000)],
    ]  # fmt: skip
    return rng.choice(makers)()


def members(value):
    if isinstance(value, RECORDS):
        names = value.__slots__ if type(value) is Slotted else vars(value)
        return [part for name in sorted(names) if hasattr(value, name) for part in (name, getattr(value, name))]
    if isinstance(value, MAPPINGS):
        return [part for pair in value.items() for part in pair]
    is_listed = isinstance(value, (*SEQUENCES, tuple)) or (isinstance(value, np.ndarray) and value.dtype == object)
    return list(value) if is_listed else []


def is_mutable(value):
    others = (set, bytearray, array.array, np.ndarray, paddle.Tensor, np.random.Generator, random.Random)
    return isinstance(value, RECORDS + SEQUENCES + MAPPINGS + others)


def content(value):
    if isinstance(value, np.random.Generator | random.Random):
        return value.getstate() if isinstance(value, random.Random) else repr(value.bit_generator.state)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, np.isfortran(value), value.dtype == object or value.tobytes()
    if members(value) or isinstance(value, RECORDS):
        return getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    return repr(value.tolist() if isinstance(value, paddle.Tensor) else value)


def described(roots):
    """Every value in the order of a walk, with an object's number where it is met again; and the objects."""
    numbers, objects, lines, todo = {}, [], [], deque(roots)
    while todo:
        value = todo.popleft()
        if id(value) in numbers:
            lines.append(numbers[id(value)])
            continue
        if is_mutable(value):
            numbers[id(value)] = len(objects)
            objects.append(value)
        lines.append((type(value), content(value), len(members(value))))
        todo += members(value)
    return lines, objects


def change(rng, roots):
    objects = described(roots)[1][:80]
    target, draw = rng.choice(objects[: rng.choice([4, 80])]), rng.random()
    value = fresh(rng, objects) if draw < 0.5 else rng.choice(objects) if draw < 0.7 else atom(rng)
    removes = rng.random() < 0.15
    if isinstance(target, RECORDS):
        name = rng.choice("abc")
        delattr(target, name) if removes and name != "a" and hasattr(target, name) else setattr(target, name, value)
    elif isinstance(target, MAPPINGS):
        target.pop(key(rng), None) if removes else target.__setitem__(key(rng), value)
    elif isinstance(target, SEQUENCES):
        edits = [target.pop, target.reverse, lambda: target.__setitem__(0, value)] if target else []
        rng.choice([lambda: target.append(value), *edits])()
    elif isinstance(target, set):
        target ^= {key(rng)}
    elif isinstance(target, np.random.Generator | random.Random):
        target.random()
    elif isinstance(target, np.ndarray) and target.dtype == object:
        target[0] = value
    else:
        target[rng.randrange(len(target))] = rng.randrange(9)


def built(seed):
    first, second, shared = Plain(), [], {}
    builder = random.Random(seed)
    for _ in range(40):
        change(builder, [first, second, shared])
    return first, second, shared


def start(run_dir, seed, stop):
    first, second, shared = built(seed)
    supervisor = resumer.Supervisor(run_dir, track={"first": first, "second": second}, steps=12)
    supervisor.state["shared"] = shared
    with supervisor as sv:
        while sv.global_step != stop and not sv.should_stop():
            rng = random.Random(f"{seed}/{sv.global_step}")
            for _ in range(rng.randrange(8)):
                change(rng, [first, second, sv.state["shared"]])
            sv.step()
    return described([first, second, sv.state])[0]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RESUMER_GRAPHS", 12))))
def test_values_and_aliases_are_equal(tmp_path, capsys, seed):
    for stop in sorted(random.Random(seed).sample(range(1, 12), 3)):
        start(tmp_path / "stopped", seed, stop)
    assert start(tmp_path / "stopped", seed, None) == start(tmp_path / "straight", seed, None)
    said = capsys.readouterr()
    assert said.err == "" and "wins" not in said.out
