"""An SVG document as the bytes of a picture file."""

import functools
import io
from typing import NamedTuple

from resumer.errors import ResumerError
from resumer.metrics.plotting import svg

FORMATS = ("png", "svg", "pdf", "jpg", "jpeg", "webp")

_SCALE = 1.5
_SAMPLE = 8
_IN_NO_FONT = "\u0378"  # Unicode leaves it unassigned


class Rendered(NamedTuple):
    content: bytes
    lacking: str = ""
    """The characters that no installed font has."""


def render(document: str, kind: str) -> Rendered:
    """`kind` is one of FORMATS. An SVG keeps its text as text, so its fonts are the viewer's business."""
    if kind == "svg":
        return Rendered(document.encode())
    try:
        import vl_convert
    except ImportError:
        advice = "Install it:  pip install vl-convert-python\nOr draw a .svg, which needs nothing more."
        raise ResumerError(f"a .{kind} needs vl-convert\n{advice}") from None
    # The renderer stops looking for fonts at a label's first lacking character, which would cost those after it too.
    lacking = _lacking({character for character in document if not character.isascii()})
    document = document.translate(dict.fromkeys(map(ord, lacking), "□"))
    if kind == "pdf":
        return Rendered(vl_convert.svg_to_pdf(document), lacking)
    png = vl_convert.svg_to_png(document, scale=_SCALE)
    return Rendered(png if kind == "png" else _recoded(png, kind), lacking)


def _lacking(characters: set[str]) -> str:
    """Those that come out as the renderer's own stand-in."""
    import vl_convert

    @functools.cache
    def look_of(character: str, font: str) -> bytes:
        return vl_convert.svg_to_png(svg.document(16, 16, svg.element("text", character, y=12, font_family=font)))

    def is_lacking(character: str) -> bool:
        font = svg.font_for(character)
        return look_of(character, font) == look_of(_IN_NO_FONT, font)

    # Each look takes milliseconds, and a font that has a handful of the common ideographs has the others too.
    common = sorted(character for character in characters if "\u4e00" <= character <= "\u9fa5")
    if not any(map(is_lacking, common[:: len(common) // _SAMPLE + 1])):
        characters = characters.difference(common)
    return "".join(filter(is_lacking, sorted(characters)))


def _recoded(png: bytes, kind: str) -> bytes:
    from PIL import Image, WebPImagePlugin  # noqa: F401  # else Pillow loads all its plugins to find this one

    out, pixels = io.BytesIO(), Image.open(io.BytesIO(png))
    if kind == "webp":
        pixels.save(out, "webp", quality=90, method=0)  # the fastest
    else:
        pixels.convert("RGB").save(out, "jpeg", quality=90)
    return out.getvalue()
