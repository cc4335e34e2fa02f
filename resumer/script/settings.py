"""How the script had built its variables as training began, by which a resume tells what was edited."""

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from paddle.optimizer.lr import LRScheduler, ReduceOnPlateau

from resumer.config.edits import Edit
from resumer.config.recording import redacted
from resumer.script import modules, variables
from resumer.script.level import Level
from resumer.state.part import Remark
from resumer.state.walk import atoms, outlines
from resumer.state.walk.baseline import Baseline, Node, Step, shown
from resumer.state.walk.kinds import RandomGenerator
from resumer.wording import listing

_DEEPEST, _MOST, _MOST_SHOWN = 4, 4000, 12
_SECRET = ("token", "secret", "password", "key")


def _values(node: Node) -> dict[Step, Any]:
    values = {Step(".", name): item for name, item in node.attributes.items()}
    items = node.items or []
    if node.kind.is_mapping and len(items) <= 200:
        pairs = zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)
        values |= {Step("[", key): item for key, item in pairs if type(key) is str}
    return values


def _is_of_this_process(step: Step, value: Any) -> bool:
    """By its name too, as a small process id may equal a number of epochs."""
    is_named_so = any(word in str(step.key).lower() for word in ("pid", "proc"))
    return is_named_so and type(value) is int and value in (os.getpid(), os.getppid())


def of(level: Level) -> dict[str, Any]:
    """Typed values as text, and all else by a checksum."""
    assert level.tracker
    baseline, typed, built = level.tracker.baseline, dict[str, str](), dict[str, Any]()
    for node in baseline.nodes.values():
        path, is_scheduler = node.path, isinstance(node.value, LRScheduler)
        if (len(path) > _DEEPEST or len(typed) + len(built) > _MOST) and not is_scheduler:
            continue
        for step, value in _values(node).items():
            if _is_of_this_process(step, value):
                continue
            if atoms.is_atom(value) and (text := outlines.typed(value)) != outlines.UNTYPED:
                is_secret = type(value) is str and str(step.key).lower().endswith(_SECRET)
                typed[shown([*path, step])] = "***" if is_secret else redacted(text)
        if node.kind.is_bulk or (node.items and not node.kind.is_mapping and node.kind.is_ordered):
            built[node.name] = node.checksum or node.glimpse or outlines.checksum_of_items(node)
        elif isinstance(node.kind, RandomGenerator):
            built[node.name] = node.checksum
    return {"typed": typed, "built": built, "sources": _sources(level)}


def _sources(level: Level) -> dict[str, str]:
    files: dict[str, Any] = {name: space.get("__file__") for name, space in modules.own_modules().items()}
    used = {frame.f_globals["__name__"] for frame in variables.frames_to(level.frame)}
    found = {}
    for name in files if len(files) <= 200 else used & files.keys():
        with suppress(OSError, TypeError):
            text = b"\n".join(Path(files[name]).read_bytes().splitlines())
            found[Path(sys.argv[0]).name if name == "__main__" else name] = xxhash.xxh3_64_hexdigest(text)
    return found


def differences(then: dict[str, Any], now: dict[str, Any]) -> list[Edit | Remark]:
    changed = {
        part: [name for name in now[part] if then[part].get(name, now[part][name]) != now[part][name]] for part in now
    }
    edits = [Edit(name, then["typed"][name], now["typed"][name]) for name in changed["typed"]]
    said: list[Edit | Remark] = [*edits[:_MOST_SHOWN]]
    if len(edits) > _MOST_SHOWN:
        said.append(Remark(f"and {len(edits) - _MOST_SHOWN} more edits"))
    if changed["sources"]:
        said.append(Remark(f"source changed since the checkpoint: {listing(changed['sources'])}"))
    if changed["built"]:
        said.append(
            Remark(f"built differently than at the last start: {listing(changed['built'])}", is_warning=not said)
        )
    return said


def rerun_schedulers(baseline: Baseline, then: dict[str, Any], now: dict[str, Any]) -> None:
    """One whose settings were edited is run from its start to where the saved one was."""
    edited = {name.rpartition(".")[0] for name, text in now["typed"].items() if then["typed"].get(name, text) != text}
    nodes = [node for node in baseline.nodes.values() if isinstance(node.value, LRScheduler)]
    inner = {id(item) for node in nodes for item in node.attributes.values()}
    for node in (node for node in nodes if id(node.value) not in inner):
        family = [node, *(each for each in nodes if any(each.value is item for item in node.attributes.values()))]
        if any(each.name in edited for each in family) and not isinstance(node.value, ReduceOnPlateau):
            steps = node.value.last_epoch - node.attributes["last_epoch"]
            baseline.undo(list(baseline.changes(family)))
            for _ in range(steps):
                node.value.step()
