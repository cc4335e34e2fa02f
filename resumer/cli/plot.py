"""resumer plot"""

import importlib.util
from pathlib import Path

import click

from resumer.checkpoint import disk
from resumer.errors import ConfigError, ResumerError
from resumer.exporting import delivery
from resumer.runfolder import locating, overview
from resumer.wording import listing

_FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")


@click.command("plot")
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--out", required=True, type=click.Path(path_type=Path, dir_okay=False), help="A .png, .svg or .pdf.")
@click.option("-m", "--metric", "wanted", multiple=True, metavar="NAME", help="Draw only this; may be repeated.")
def command(runs: tuple[Path, ...], out: Path, wanted: tuple[str, ...]) -> None:
    """Draw training and validation curves, one chart a metric, with resumes and edits marked.

    \b
    Example:
      resumer plot runs/adam runs/sgd --out curves.png
    """
    if (kind := out.suffix[1:].lower()) not in _FORMATS:
        raise ConfigError(f"--out {out}: the suffix chooses the format, one of {', '.join(_FORMATS)}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ResumerError("resumer plot needs matplotlib\nInstall it:  pip install matplotlib")
    from resumer.metrics.plotting import figure  # slow, and `resumer --help` imports every command

    found = [overview.curves_of(locating.find_run(run)) for run in runs]
    drawn = [run for run in found if run.curves]
    logged = list(dict.fromkeys(metric for run in drawn for metric in run.curves))
    if not logged:
        raise ResumerError(f"nothing to draw: no metrics are logged yet in {listing(run.name for run in found)}")
    if unknown := [metric for metric in wanted if metric not in logged]:
        raise ConfigError(f"there is no metric {unknown[0]!r}, only {listing(logged, limit=40)}")
    for run in (run for run in found if not run.curves):
        click.echo(f"warning: {run.name} has logged nothing yet, and is left out", err=True)
    metrics = list(dict.fromkeys(wanted)) or sorted(logged, key=lambda metric: metric == "lr")
    picture, missing = figure.render(drawn, metrics, kind)
    with delivery.staged(out.expanduser()) as file, disk.reporting(f"write {out}"):
        file.write_bytes(picture)
    if missing:
        advice = "for Chinese, install Noto Sans CJK or WenQuanYi"
        click.echo(f"warning: no installed font has {missing[:12]}, so boxes are drawn; {advice}", err=True)
    click.echo(f"wrote {out}: {listing(metrics, limit=12)}")
