"""Between live Paddle objects and the matching: what `init.from` does, in its barest form."""

from resumer.interop.matching import Target, match
from resumer.interop.reading import read_foreign


def targets_of(model):
    targets = []
    for name, tensor in model.state_dict().items():
        layer, _, leaf = name.rpartition(".")
        owner = dict(model.named_sublayers(include_self=True))[layer]
        kinds = tuple(kind.__name__ for kind in type(owner).__mro__[:-1])
        dtype = str(tensor.dtype).removeprefix("paddle.")
        targets.append(Target(name, tuple(tensor.shape), dtype, kinds, leaf not in ("_mean", "_variance")))
    return targets


def init_from(path, model, optimizer=None, schedule=None, **init):
    kind = type(optimizer).__name__ if optimizer else None
    transfer = match(read_foreign(path), targets_of(model), optimizer=kind, **init)
    state = model.state_dict()
    for name, array in transfer.weights.items():
        state[name].set_value(array)
    for name, slots in transfer.slots.items():
        optimizer._create_accumulators(state[name].block, [state[name]])
        for slot, array in slots.items():
            optimizer._accumulators[slot][state[name].name].set_value(array)
    if schedule:
        schedule.step(transfer.schedule_position)
    return transfer
