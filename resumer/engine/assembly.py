"""From a config and the user's objects to the state of a run. Nothing on disk is touched yet."""

from typing import Any

from resumer.config.schema import Config
from resumer.distributed import group
from resumer.engine.state import RunState
from resumer.errors import ConfigError
from resumer.optim import precision
from resumer.runfolder.folder import RunFolder
from resumer.state.live import LiveObjects


def assemble(
    config: Config, user_state: dict[Any, Any], model: Any, optimizer: Any, program: Any, track: Any
) -> RunState:
    if config.run_dir is None:
        raise config.mistake("run_dir", "a config that is not a file has no name to derive it from; set it")
    folder, ranks, train = RunFolder.at(config.run_dir), group.join(), config.train
    if program is not None and (train.amp or train.ema or train.clip_grad_norm or ranks.size > 1):
        raise ConfigError("amp, ema, clip_grad_norm and several processes need a model; a program must build them in")
    live = LiveObjects(folder.path, model, optimizer, program, track)
    precision.prepare(train.amp, list(live.layers.models.values()), [o.optimizer for o in live.optimizers.values()])
    return RunState(config, folder, ranks, live, user_state)
