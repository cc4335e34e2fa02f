"""Users' text in a picture: the fonts that can draw it, and how it is made to fit. Sizes are in points."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.font_manager import FontEntry, FontProperties, fontManager

SIZE = 9.0
_DEFAULT = "DejaVu Sans"  # matplotlib brings it
_CHINESE = ("Noto Sans CJK", "Source Han Sans", "PingFang", "Microsoft YaHei", "WenQuanYi", "SimHei")


def printable(text: str) -> str:
    """One line. What a font or XML cannot hold, such as a control character, becomes a box."""
    return "".join(c if c.isprintable() else " " if c.isspace() else "□" for c in text)


def fonts_for(text: str) -> tuple[list[str], str]:
    """The font families that together draw `text`, and the characters that no installed font has."""
    families, missing = [_DEFAULT], _missing(set(printable(text)), _DEFAULT)
    if missing:
        for family in _installed_families():
            still_missing = _missing(missing, family)
            if still_missing != missing:
                families.append(family)
            if not (missing := still_missing):
                break
    return [*families, "sans-serif"], "".join(sorted(missing))


def _missing(characters: set[str], family: str) -> set[str]:
    try:
        font = font_manager.get_font(font_manager.findfont(FontProperties(family=[family])))
    except (OSError, RuntimeError):
        return characters
    return {character for character in characters if not font.get_char_index(ord(character))}


def _installed_families() -> list[str]:
    """The usual fonts for Chinese come first."""
    # matplotlib lists the fonts once and keeps that list on disk, so it misses any that were installed later.
    for path in set(font_manager.findSystemFonts()) - {font.fname for font in fontManager.ttflist}:
        with suppress(OSError, RuntimeError, ValueError):
            fontManager.addfont(path)

    def rank(font: FontEntry) -> tuple[bool, bool, str]:
        return not font.name.startswith(_CHINESE), not font.name.endswith(" SC"), font.name

    names = dict.fromkeys(font.name for font in sorted(fontManager.ttflist, key=rank))
    return [name for name in names if not name.replace(" ", "").lstrip(".").startswith("LastResort")]  # only boxes


@cache
def _ems(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF" or _missing({character}, _DEFAULT):
        return 1.0
    font = font_manager.get_font(font_manager.findfont(_DEFAULT))
    font.set_size(100, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 2**16 / 100


def width(text: str, size: float = SIZE) -> float:
    return size * sum(map(_ems, text))


def _fitting(text: str, room: float, size: float) -> int:
    """How many of the first characters fit."""
    for count, character in enumerate(text):
        if (room := room - width(character, size)) < 0:
            return count
    return len(text)


def shortened(text: str, room: float, size: float = SIZE) -> str:
    """Without its middle if it is too long: names and paths tend to differ at their ends."""
    text = printable(text)
    if width(text, size) <= room:
        return text
    head, tail = (_fitting(end, (room - size) / 2, size) for end in (text, text[::-1]))
    return f"{text[:head]}…{text[len(text) - tail :]}"


def wrapped(text: str, room: float) -> Iterator[str]:
    """Lines that fit. matplotlib breaks only at spaces, and Chinese has none."""
    text = printable(text)
    while (count := _fitting(text, room, SIZE)) < len(text):
        cut = text.rfind(" ", count // 2, count) + 1 or count
        yield text[:cut].rstrip()
        text = text[cut:]
    yield text
