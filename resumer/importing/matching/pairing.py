"""Deciding which saved tensor goes to which of the model's: by rename, then by name, then by inference."""

from dataclasses import dataclass, replace

from resumer.importing.foreign import ForeignCheckpoint
from resumer.importing.matching import refusals
from resumer.importing.matching.alignment import Reading, readings_by_family
from resumer.importing.matching.inventory import take_inventory, with_step
from resumer.importing.matching.layers import PADDLE_ROLE, is_generated
from resumer.importing.matching.nameless import namings
from resumer.importing.matching.request import Request


@dataclass(frozen=True)
class Pairing:
    source: ForeignCheckpoint
    """With the names that were worked out for it, if it had none."""
    stated: Reading
    """Pairs that the names, or `init.rename`, leave no doubt about."""
    inferred: Reading

    @property
    def pairs(self) -> Reading:
        return self.inferred | self.stated


def pair(source: ForeignCheckpoint, request: Request) -> Pairing:
    """Pair all that can be paired, or refuse if that can be done in several ways. Shapes may still differ."""
    inventory = take_inventory(source)
    skipped = request.skipped()
    pins = request.renamed(inventory.weights + inventory.counters)
    if source.nameless:
        return _pair_nameless(source, request, pins, skipped)

    taken = set(pins.values())
    free = [name for name in inventory.weights + inventory.counters if name not in taken]
    named = _by_name(free, request, settled=skipped | pins.keys())
    stated = {name: saved for name, saved in (named | pins).items() if name not in skipped}
    wanted = {target.name for target in request.targets if not target.alias_of} - skipped - stated.keys()
    if not wanted:
        return Pairing(source, stated, {})

    saved = dict.fromkeys(inventory.weights).keys() - named.values()
    families = readings_by_family(source, saved, request.targets, wanted, pins)
    if undecided := [readings for readings in families if len(readings) > 1]:
        raise refusals.ambiguous(source, request, undecided)
    return Pairing(source, stated, {name: saved for (reading,) in families for name, saved in reading.items()})


def _by_name(saved: list[str], request: Request, settled: set[str]) -> Reading:
    names = {target.name for target in request.targets}
    exact = {name: name for name in saved if name in names}
    if names - settled <= exact.keys():
        return exact
    # Generated names that agree only in part have shifted: the file's `fc_1` is then not the model's `fc_1`.
    chosen = [name for name in saved if not is_generated(name)]
    in_pytorch = {target.pytorch_name for target in request.targets} - names
    other_style = [n for n in chosen if n in in_pytorch or "/" in n or PADDLE_ROLE.fullmatch(n.rpartition(".")[2])]
    spelt_otherwise = {place: name for name in other_style if (place := request.place_of(name))}
    return spelt_otherwise | {name: name for name in chosen if name in names}


def _pair_nameless(source: ForeignCheckpoint, request: Request, pins: Reading, skipped: set[str]) -> Pairing:
    stated = {name: saved for name, saved in pins.items() if name not in skipped}
    found = namings(source, request.targets, skipped)
    found = [naming for naming in found if stated.items() <= naming.reading.items()] or found
    complete = all(target.alias_of or target.name in skipped or target.name in stated for target in request.targets)
    if len(found) != 1 and complete:
        return Pairing(source, stated, {})
    if not found:
        raise refusals.unexplained(source, request)
    if len(found) > 1:
        named = replace(source, generated_names=found[0].generated_names)
        raise refusals.ambiguous(named, request, [[naming.reading for naming in found]])

    (naming,) = found
    settled, taken = skipped | stated.keys(), set(stated.values())
    inferred = {name: saved for name, saved in naming.reading.items() if name not in settled and saved not in taken}
    named = replace(source, generated_names=naming.generated_names)
    return Pairing(with_step(named, {*inferred.values(), *taken}), stated, inferred)
