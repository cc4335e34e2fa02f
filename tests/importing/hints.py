"""Following a refusal's advice as a user would: through a shell, then through YAML."""

import shlex

import pytest
import yaml

from resumer.errors import CheckpointError


def refusal(function, *arguments, **keywords):
    with pytest.raises(CheckpointError) as caught:
        function(*arguments, **keywords)
    return str(caught.value)


def hints(message, key):
    """The value of each `-o init.<key>=...` in a message."""
    options = [shlex.split(line[line.index("-o ") :]) for line in message.splitlines() if f"-o init.{key}=" in line]
    return [yaml.safe_load(option.partition("=")[2]) for _, option in options]
