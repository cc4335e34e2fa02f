"""resumer export"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import click

from resumer.checkpoint import disk
from resumer.cli import configuring, layout, rebuilding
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
    trainable: bool


@click.command("export", cls=configuring.TakesOverrides)
@click.argument("run", type=click.Path(path_type=Path))
@click.option("--format", "kind", required=True, type=click.Choice([*weights.WRITERS, "inference"]))
@click.option("--out", required=True, metavar="PATH", help="A file; for inference, a prefix. A folder gets model.*.")
@click.option("--at", metavar="STEP|best", help="Which checkpoint; the latest by default.")
@click.option("--model", "part", metavar="NAME", help="One of several models, or a sublayer.")
@click.option("--no-ema", is_flag=True, help="The trained weights, even if the run keeps a moving average.")
@click.option("--trainable", is_flag=True, help="Only what trains, such as an adapter.")
@rebuilding.config_options
def command(
    run: Path,
    kind: str,
    out: str,
    at: str | None,
    part: str | None,
    no_ema: bool,
    trainable: bool,
    config: str | None,
    overrides: tuple[str, ...],
) -> None:
    """Write a run's model for other tools.

    \b
    Example:
      resumer export runs/digits --format pdparams --out digits.pdparams --at best
      resumer export runs/tuned --format safetensors --out adapter.safetensors --trainable
      resumer export runs/digits --format inference --out serving/digits
    """
    if trainable and kind == "inference":
        raise click.UsageError("an inference model needs all weights; use --trainable with pdparams or safetensors")
    run, request = run.expanduser(), _Request(kind, _place(out, kind), not no_ema, part, trainable)
    if not (locating.checkpoint_folder(run) or locating.run_folder(run)):
        raise locating.absent(run)
    if kind == "inference":
        layout.echo_lines(_inference(run.absolute(), at, request, config, overrides))
    else:
        layout.echo_lines(contents.using([run], at, lambda checkpoint: _weights(checkpoint, request)))


def _place(out: str, kind: str) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or out.endswith(("/", os.sep)):
        return path / ("model" if kind == "inference" else f"model.{kind}")
    return path


def _weights(checkpoint: Contents, request: _Request) -> list[str]:
    model = weights.weights(checkpoint, request.averaged, request.part, request.trainable)
    with delivery.staged(request.out) as file, disk.reporting(f"write {request.out}"):
        weights.WRITERS[request.format](model, file)
        size = disk.size_text(file.stat().st_size)
    return [f"wrote {request.out} ({counted(len(model.forms), 'tensor')}, {size}): {_origin(checkpoint, request)}"]


def _inference(run: Path, at: str | None, request: _Request, config: str | None, overrides: Sequence[str]) -> list[str]:
    # paddle.jit.save converts the model once its inputs are known.
    overrides = [*overrides, "train.to_static=false", *([] if request.averaged else ["train.ema=null"])]
    advice = "Or take the weights alone:   --format pdparams"
    settings = rebuilding.from_checkpoint(run, at, lambda found: rebuilding.config_of(found, config, overrides, advice))
    trainer = loading.trainer_class(settings)(settings)
    from resumer.trainer import exporting

    job, checkpoint = exporting.loaded(trainer, run, at)
    with delivery.staged(request.out) as prefix:
        proof = exporting.export(trainer, job, prefix, request.part)
    verdict = "the model draws random numbers in eval mode, so only the shapes of its outputs were compared"
    if proof.largest_difference is not None:
        verdict = f"paddle.inference answers as the live model does, within {proof.largest_difference:.2g}"
    files = ", ".join(str(request.out.with_name(name)) for name in proof.files)
    facts = [*(("Input", text) for text in proof.inputs), ("Tried", "; ".join(proof.tried)), ("Checked", verdict)]
    origin = _origin(contents.of_stored(checkpoint), replace(request, averaged=bool(settings.train.ema)))
    return [f"wrote {files}: {origin}", *layout.columns(facts)]


def _origin(checkpoint: Contents, request: _Request) -> str:
    what = "the moving average" if request.averaged and weights.has_average(checkpoint) else "the weights"
    finite = checkpoint.stored is None or checkpoint.stored.manifest.finite
    return f"{what} of step {checkpoint.step}" + ("" if finite else ", which holds values that are not finite")
