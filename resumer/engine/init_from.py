"""`init.from`: a run's first weights, and perhaps its first step, from another run or another tool."""

import re
from dataclasses import replace
from pathlib import Path

import paddle

from resumer.checkpoint.progress import Progress
from resumer.config.recording import redacted
from resumer.config.schema import Config
from resumer.data.feeds import Feeds
from resumer.engine.restore import Restored, Restorer
from resumer.importing import opening
from resumer.importing.matching import Target, Transfer
from resumer.importing.matching.adapters import stacked
from resumer.importing.matching.request import Request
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
    names = [settings.source] if isinstance(settings.source, str) else settings.source
    if len(names) > 1 and settings.state == "all":
        raise config.mistake("init.state", "all takes one checkpoint, and init.from names several; use weights")
    paths = [Path(name).expanduser() for name in names]
    owns = [opening.own_checkpoint(path) for path in paths]
    is_plain = (
        settings.state == "all" and not (settings.skip or settings.rename) and settings.transpose in ("auto", False)
    )
    if owns[0] and is_plain and not restorer.differences(owns[0]):
        return restorer.fork(owns[0])
    optimizer = None
    if settings.state == "all":
        if len(live.main_optimizers) != 1 or live.program:
            problem = "all takes one dynamic-graph optimizer, or else a resumer run that fits as it is; use weights"
            raise config.mistake("init.state", problem)
        optimizer = live.optimizers[live.main_optimizers[0]].kind.partition("(")[0]
    sources = [
        opening.as_foreign(own, optimizer is not None) if own else opening.read_foreign(path)
        for path, own in zip(paths, owns, strict=True)
    ]
    transfer = stacked(sources, Request(targets(live), settings.skip, settings.rename, settings.transpose), optimizer)
    _load_weights(live, transfer)
    if optimizer:
        _load_slots(live, transfer)
        feeds.skip(transfer.step)
        progress = replace(progress, step=transfer.step, epoch=feeds.main.position.epoch if feeds.main else 0)
        schedules.begin_at(progress.step, progress.epoch, transfer.schedule_position)
    lines = [f"from {', '.join(map(redacted, names))}:", *transfer.report]
    return Restored(progress, lines=lines, warnings=transfer.warnings)


def targets(live: LiveObjects) -> list[Target]:
    """The model's tensors, as the matching wants them described."""
    if live.program:
        forms = {name.removeprefix("model/"): form for name, form in live.program.forms().items()}
        return [
            Target(name, shape, dtype, (), True, is_linear=bool(re.fullmatch(r"(linear|fc)_\d+\.w_0", name)))
            for name, (dtype, shape) in forms.items()
        ]
    tensors = {n.removeprefix("model/"): t for n, t in live.layers.tensors().items() if n.startswith("model/")}
    layers = dict(live.layers.sublayers())
    owners = {name: type(layers.get(f"model/{name[: name.rfind('.') + 1]}")) for name in tensors}
    not_linear = {id(tensor) for name, tensor in tensors.items() if not _is_linear_weight(name, owners[name])}
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return [
        Target(
            name,
            shape=tuple(tensor.shape),
            dtype=memory.dtype_of(tensor),
            kinds=tuple(kind.__name__ for kind in owners[name].__mro__),
            trainable=not is_statistic(name, tensor),
            alias_of=None if first_names[id(tensor)] == name else first_names[id(tensor)],
            is_linear=tensor.ndim == 2 and id(tensor) not in not_linear,
            is_frozen=tensor.stop_gradient,
        )
        for name, tensor in tensors.items()
    ]


def _is_linear_weight(name: str, owner: type) -> bool:
    """Of Paddle's own Linear layers, parallel and quantised ones included. The one in `paddle.compat` is [out, in]."""
    classes = (f"{kind.__module__}.{kind.__name__}" for kind in owner.__mro__)
    return name.rpartition(".")[2] == "weight" and any(re.fullmatch(r"paddle\.(?!compat).*Linear", c) for c in classes)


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
