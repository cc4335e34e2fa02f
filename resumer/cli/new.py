"""resumer new"""

import json
from importlib import resources
from pathlib import Path

import click

from resumer.checkpoint import disk
from resumer.errors import ConfigError
from resumer.wording import quoted

_FILES = ("config.yaml", "trainer.py")


@click.command("new")
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
def command(folder: Path) -> None:
    """Write a config and a trainer that learn as they are, to make your own from.

    \b
    Example:
      resumer new spirals && resumer train spirals/config.yaml
    """
    if taken := [str(folder / name) for name in _FILES if (folder / name).exists()]:
        raise ConfigError(f"{' and '.join(taken)} would be overwritten; choose another folder")
    run_dir = json.dumps(f"runs/{folder.resolve().name}", ensure_ascii=False)
    with disk.reporting(f"write to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            text = resources.files("resumer.cli").joinpath("template").joinpath(name).read_text(encoding="utf-8")
            (folder / name).write_text(text.replace("runs/spirals", run_dir), encoding="utf-8")
    click.echo(f"wrote {folder / _FILES[0]} and {folder / _FILES[1]}")
    click.echo(f"Train:  resumer train {quoted(str(folder / _FILES[0]))}")
