"""Whether a checkpoint fits the live objects, judged from names, shapes and kinds alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from resumer.checkpoint.stored import StoredCheckpoint

Form = tuple[str, tuple[int, ...]]  # dtype, shape


@dataclass(frozen=True)
class Expectation:
    """What the live objects need: tensors as `model/head.weight` or `tracked/name.weight`, and optimizers' kinds."""

    tensors: Mapping[str, Form]
    optimizers: Mapping[str, str]
    tracked: Sequence[str]


@dataclass(frozen=True)
class Difference:
    """A tensor or an optimizer that is not as it was saved."""

    name: str  # as `resume.reinit` would spell it
    saved: str
    now: str
    optimizer: str | None = None

    def allowed_by(self, reinit: Sequence[str]) -> bool:
        if self.optimizer is not None:
            return "optimizer" in reinit or self.name in reinit
        return any(fnmatchcase(self.name, pattern) for pattern in reinit)


def differences(checkpoint: StoredCheckpoint, live: Expectation) -> list[Difference]:
    """All that does not fit. A tracked object that was added or removed as a whole is no misfit."""
    manifest = checkpoint.manifest
    came_or_went, loose = set(manifest.tracked) ^ set(live.tracked), set(manifest.loose)
    saved = {name: at.entry[:2] for name, at in checkpoint.index.items() if name.startswith(("model/", "tracked/"))}
    found = []
    for full_name in {**live.tensors, **saved}:
        section, _, name = full_name.partition("/")
        before, now = saved.get(full_name), live.tensors.get(full_name)
        if before == now or (full_name in loose and not now):
            continue
        if section != "tracked" or name.partition(".")[0] not in came_or_went:
            found.append(Difference(name, _describe(before, now), _describe(now, before)))
    for name in {**live.optimizers, **manifest.optimizers}:
        kinds = manifest.optimizers.get(name, "absent"), live.optimizers.get(name, "absent")
        if kinds[0] != kinds[1] and name not in came_or_went:
            found.append(Difference(f"optimizer.{name}" if name else "optimizer", *kinds, optimizer=name))
    return found


def _describe(form: Form | None, other: Form | None) -> str:
    if form is None:
        return "absent"
    return f"{form[0]} {list(form[1])}" if other and other[0] != form[0] else str(list(form[1]))


def table(found: Sequence[Difference], limit: int = 20) -> list[str]:
    """The differences as aligned lines."""
    name, saved = (max(len(getattr(d, column)) for d in found[:limit]) for column in ("name", "saved"))
    lines = [f"  {d.name:{name}}   saved {d.saved:{saved}}   now {d.now}" for d in found[:limit]]
    return [*lines, f"  and {len(found) - limit} more"] if len(found) > limit else lines


def reinit_patterns(found: Sequence[Difference]) -> list[str]:
    """A short `resume.reinit` that allows all of them."""
    for cut in (str.rpartition, str.partition):
        names = (d.name if d.optimizer is not None or "." not in d.name else cut(d.name, ".")[0] + ".*" for d in found)
        patterns = list(dict.fromkeys(names))
        if len(patterns) <= 6:
            break
    return patterns
