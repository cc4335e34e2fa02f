"""PaddleDetection's wheel has its Trainer, but no command for it."""

import sys

from ppdet.core.workspace import load_config
from ppdet.engine import Trainer

config = load_config("detect.yml")
config.worker_num = int(sys.argv[1])
Trainer(config, mode="train").train(validate=True)
