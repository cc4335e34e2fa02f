"""SVG's elements as text, and how much room a label takes."""

import html
import unicodedata
from collections.abc import Iterable, Iterator

Point = tuple[float, float]

FONT_SIZE = 12
_LATIN = "Liberation Sans, Arial, Helvetica, sans-serif"  # all of one width; the renderer brings the first
_CHINESE = "Noto Sans CJK SC, Source Han Sans SC, PingFang SC, Microsoft YaHei, WenQuanYi Micro Hei, " + _LATIN
_EMS = {**dict.fromkeys(" !'(),-./:;I[]fijlrt|", 0.3), **dict.fromkeys("%@MWmw…→", 0.9)}


def element(tag: str, *children: str, **attributes: str | float) -> str:
    """`stroke_width` is spelt stroke-width, and `class_` class."""
    spelt = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{value if isinstance(value, str) else round(value, 2)}"'
        for name, value in attributes.items()
    )
    return f"<{tag}{spelt}>{''.join(children)}</{tag}>\n"


def document(width: float, height: float, *children: str) -> str:
    paper = element("rect", width=width, height=height, fill="white")
    size: dict[str, str | float] = {"width": width, "height": height, "viewBox": f"0 0 {width} {height}"}
    root = element("svg", paper, *children, xmlns="http://www.w3.org/2000/svg", **size)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{root}'


def moved(x: float, y: float, *children: str, **attributes: str) -> str:
    return element("g", *children, transform=f"translate({x:g} {y:g})", **attributes)


def path(strokes: Iterable[Iterable[Point]], **attributes: str | float) -> str:
    """Lines through each stroke's points, with the pen lifted between strokes."""
    outline = "".join("M" + " ".join(f"{x:.2f},{y:.2f}" for x, y in stroke) for stroke in strokes)
    return element("path", d=outline, **{"fill": "none", "stroke_linejoin": "round", **attributes})


def text(label: str, x: float, y: float, anchor: str = "start", size: float = FONT_SIZE, **attributes: str) -> str:
    """A line whose middle is at height `y`. What XML cannot hold, such as a control character, becomes a box."""
    shown = "".join(c if c.isprintable() else " " if c.isspace() else "□" for c in label)
    place: dict[str, str | float] = {"x": x, "y": y + 0.35 * size, "text_anchor": anchor, "font_size": size}
    return element("text", html.escape(shown, quote=False), font_family=font_for(shown), **place, **attributes)


def font_for(label: str) -> str:
    """Any installed font stands in for a lacking character, but the search is slow and may find a bold face."""
    return _CHINESE if any(map(_is_wide, label)) else _LATIN


def _is_wide(character: str) -> bool:
    return unicodedata.east_asian_width(character) in "WF"


def width(label: str, size: float = FONT_SIZE) -> float:
    """An estimate, as it is the viewer of an SVG who picks the font."""
    return size * sum(1 if _is_wide(c) else _EMS.get(c, 0.72 if c.isupper() else 0.57) for c in label)


def _fitting(label: str, room: float, size: float) -> int:
    """How many of the first characters fit."""
    for count, character in enumerate(label):
        if (room := room - width(character, size)) < 0:
            return count
    return len(label)


def shortened(label: str, room: float, size: float = FONT_SIZE) -> str:
    """Without its middle if need be: names and paths tend to differ at their ends."""
    if width(label, size) <= room:
        return label
    head, tail = (_fitting(end, (room - size) / 2, size) for end in (label, label[::-1]))
    return f"{label[:head]}…{label[len(label) - tail :]}"


def wrapped(label: str, room: float) -> Iterator[str]:
    """Lines that fit, broken at a space where there is one."""
    while (count := _fitting(label, room, FONT_SIZE)) < len(label):
        cut = label.rfind(" ", count // 2, count) + 1 or count
        yield label[:cut].rstrip()
        label = label[cut:]
    yield label
