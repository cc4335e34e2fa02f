"""`init.from`: a run's first weights, and perhaps its first step, from another run or another tool."""

from dataclasses import replace
from pathlib import Path

import paddle

from resumer.checkpoint.progress import Progress
from resumer.config.recording import redacted
from resumer.config.schema import Config
from resumer.data.feeds import Feeds
from resumer.engine.restore import Restored, Restorer
from resumer.importing import opening
from resumer.importing.matching import Target, Transfer, match
from resumer.optim.schedule import Schedules
from resumer.state import memory
from resumer.state.layers import is_statistic
from resumer.state.live import LiveObjects


def initialise(
    config: Config, progress: Progress, live: LiveObjects, restorer: Restorer, feeds: Feeds, schedules: Schedules
) -> Restored:
    """`progress` is that of a run at its very start."""
    settings = config.init
    assert settings.source is not None
    path = Path(settings.source).expanduser()
    own = opening.own_checkpoint(path)
    is_plain = settings.state == "all" and not settings.skip and not settings.rename
    if own and is_plain and not restorer.differences(own):
        return restorer.fork(own)
    optimizer = None
    if settings.state == "all":
        if len(live.main_optimizers) != 1 or live.program:
            problem = "all takes one dynamic-graph optimizer, or else a resumer run that fits as it is; use weights"
            raise config.mistake("init.state", problem)
        optimizer = live.optimizers[live.main_optimizers[0]].kind.partition("(")[0]
    source = opening.as_foreign(own, optimizer is not None) if own else opening.read_foreign(path)
    transfer = match(source, targets(live), skip=settings.skip, rename=settings.rename, optimizer=optimizer)
    _load_weights(live, transfer)
    if optimizer:
        _load_slots(live, transfer)
        feeds.skip(transfer.step)
        progress = replace(progress, step=transfer.step, epoch=feeds.main.position.epoch if feeds.main else 0)
        schedules.begin_at(progress.step, progress.epoch, transfer.schedule_position)
    return Restored(progress, lines=[f"from {redacted(settings.source)}:", *transfer.report])


def targets(live: LiveObjects) -> list[Target]:
    """The model's tensors, as the matching wants them described."""
    if live.program:
        forms = {name.removeprefix("model/"): form for name, form in live.program.forms().items()}
        return [Target(name, shape, dtype, (), True) for name, (dtype, shape) in forms.items()]
    owners, found = dict(live.layers.sublayers()), []
    first_names: dict[int, str] = {}
    for full_name, tensor in live.layers.tensors().items():
        section, _, name = full_name.partition("/")
        if section == "model":
            owner = owners.get(f"model/{name[: name.rfind('.') + 1]}")
            kinds = tuple(kind.__name__ for kind in type(owner).__mro__)
            first, (dtype, shape) = first_names.setdefault(id(tensor), name), memory.form_of(tensor)
            alias_of = None if first == name else first
            found.append(Target(name, shape, dtype, kinds, not is_statistic(name, tensor), alias_of))
    return found


def _load_weights(live: LiveObjects, transfer: Transfer) -> None:
    tensors = live.layers.tensors()
    for name, array in transfer.weights.items():
        live.program.assign(f"model/{name}", array) if live.program else memory.assign(tensors[f"model/{name}"], array)


def _load_slots(live: LiveObjects, transfer: Transfer) -> None:
    optimizer, tensors = live.optimizers[live.main_optimizers[0]], live.layers.tensors()
    saved_as = {id(parameter): name for name, parameter in live.layers.parameters().items()}
    slots: dict[str, dict[str, paddle.Tensor]] = {}
    for key, arrays in transfer.slots.items():
        name = saved_as[id(tensors[f"model/{key}"])]
        if not optimizer.takes(name):
            continue
        for slot, array in arrays.items():
            dtype = "bfloat16" if array.dtype == "uint16" else array.dtype.name
            tensor = slots.setdefault(name, {})[slot] = optimizer.new_slot(slot, dtype, array.shape)
            memory.assign(tensor, array)
    optimizer.attach(slots)
