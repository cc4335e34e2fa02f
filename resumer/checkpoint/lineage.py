"""Which checkpoints follow from which. Two machines that go on from one checkpoint make two *lines*."""

from resumer.checkpoint.manifest import Manifest


def after(manifest: Manifest) -> dict[str, int]:
    """The `lineage` of what is trained from this checkpoint on."""
    return {**manifest.lineage, manifest.start: manifest.progress.step}


def leads_to(one: Manifest, other: Manifest) -> bool:
    """Whether training passed through `one` on its way to `other`.

    The first release records no lineage, and its starts are all named "". So whatever came before them counts.
    """
    reached = after(other)
    return one.progress.step <= reached.get(one.start, reached.get("", -1))


def are_on_one_line(one: Manifest, other: Manifest) -> bool:
    return leads_to(one, other) or leads_to(other, one)
