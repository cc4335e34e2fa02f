"""resumer export"""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import click

from resumer.checkpoint import disk
from resumer.cli import configuring, layout
from resumer.config.schema import Config
from resumer.errors import ConfigError
from resumer.exporting import delivery, weights
from resumer.importing import contents
from resumer.importing.contents import Contents
from resumer.launch import loading
from resumer.runfolder import locating
from resumer.wording import counted


@dataclass(frozen=True)
class _Request:
    format: str
    out: Path
    averaged: bool
    part: str | None


@click.command("export", cls=configuring.TakesOverrides)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--format", "kind", required=True, type=click.Choice([*weights.WRITERS, "inference"]))
@click.option("--out", required=True, metavar="PATH", help="A file; for inference, a prefix. A folder gets model.*.")
@click.option("--at", metavar="STEP|best", help="Which checkpoint; the latest by default.")
@click.option("--model", "part", metavar="NAME", help="One of several models, or a sublayer.")
@click.option("--no-ema", is_flag=True, help="The trained weights, even if the run keeps a moving average.")
@click.option("-c", "--config", metavar="CONFIG", help="For inference; by default the run's own config.yaml.")
@click.option("-o", "--override", "overrides", multiple=True, metavar="KEY=VALUE...", help="Change its settings.")
def command(
    run: Path,
    kind: str,
    out: str,
    at: str | None,
    part: str | None,
    no_ema: bool,
    config: str | None,
    overrides: tuple[str, ...],
) -> None:
    """Write a run's model for other tools.

    \b
    Example:
      resumer export runs/digits --format pdparams --out digits.pdparams --at best
      resumer export runs/digits --format inference --out serving/digits
    """
    run, request = run.expanduser(), _Request(kind, _place(out, kind), not no_ema, part)
    if not (locating.checkpoint_folder(run) or locating.run_folder(run)):
        raise locating.absent(run)
    if kind == "inference":
        layout.echo_lines(_inference(run, at, request, config, overrides))
    else:
        layout.echo_lines(contents.using([run], at, lambda checkpoint: _weights(checkpoint, request)))


def _place(out: str, kind: str) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or out.endswith(("/", os.sep)):
        return path / ("model" if kind == "inference" else f"model.{kind}")
    return path


def _weights(checkpoint: Contents, request: _Request) -> list[str]:
    model = weights.weights(checkpoint, request.averaged, request.part)
    with delivery.staged(request.out) as file, disk.reporting(f"write {request.out}"):
        weights.WRITERS[request.format](model, file)
        size = disk.size_text(file.stat().st_size)
    origin = _origin(checkpoint, request, checkpoint.step)
    return [f"wrote {request.out} ({counted(len(model.forms), 'tensor')}, {size}): {origin}"]


def _inference(run: Path, at: str | None, request: _Request, config: str | None, overrides: Sequence[str]) -> list[str]:
    checkpoint = contents.of(run, at)
    averaged = request.averaged and weights.has_average(checkpoint)
    # The checkpoint says whether there is an average. paddle.jit.save converts the model once its inputs are known.
    overrides = [*overrides, f"train.ema={'{}' if averaged else 'null'}", "train.to_static=false"]
    settings = _settings(checkpoint.path, config, overrides)
    trainer = loading.trainer_class(settings)(settings)
    from resumer.trainer import exporting

    named = checkpoint.path.absolute() if locating.checkpoint_folder(run) else at  # a live run moves on meanwhile
    with delivery.staged(request.out) as prefix:
        proof = exporting.export(trainer, named, prefix, request.part)
    verdict = "the model draws random numbers in eval mode, so only the shapes of its outputs were compared"
    if proof.largest_difference is not None:
        verdict = f"paddle.inference answers as the live model does, within {proof.largest_difference:.2g}"
    files = ", ".join(str(request.out.with_name(name)) for name in proof.files)
    facts = [*(("Input", text) for text in proof.inputs), ("Checked", verdict)]
    return [f"wrote {files}: {_origin(checkpoint, request, trainer.global_step)}", *layout.columns(facts)]


def _settings(checkpoint: Path, config: str | None, overrides: Sequence[str]) -> Config:
    folder = checkpoint.absolute().parent.parent
    folder = folder.parent if folder.name == "set-aside" else folder
    overrides = [*overrides, f"run_dir={json.dumps(str(folder), ensure_ascii=False)}"]
    if config:
        return loading.checked_config(config, overrides)
    own = next(filter(Path.exists, [folder / "config.resolved.yaml"]), folder / "config.yaml")
    try:
        return loading.checked_config(layout.short_path(own), overrides)
    except ConfigError as error:
        raise ConfigError(
            f"an inference model is built by the run's trainer: {error}\n"
            "Name a config that has one:  -c CONFIG\n"
            "Or take the weights alone:   --format pdparams"
        ) from None


def _origin(checkpoint: Contents, request: _Request, step: int | None) -> str:
    what = "the moving average" if request.averaged and weights.has_average(checkpoint) else "the weights"
    finite = checkpoint.stored is None or checkpoint.stored.manifest.finite
    return f"{what} of step {step}" + ("" if finite else ", which holds values that are not finite")
