"""Finds installed fonts for the characters that matplotlib's own lacks, such as Chinese ones."""

import re
from contextlib import suppress

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT = "DejaVu Sans"
_LIKELY = re.compile(r"cjk|wqy|source.?han|pingfang|heiti|simhei|msyh", re.IGNORECASE)


def covering(text: str) -> tuple[list[str], str]:
    """Font families that together show `text`, and the characters that none has."""
    families = [_DEFAULT]
    lacking = _lacking(FT2Font(font_manager.findfont(_DEFAULT)), {c for c in text if c.isprintable()})
    # The system is asked, as matplotlib's cached list misses any font that was installed after it was made.
    installed = font_manager.findSystemFonts() if lacking else []
    for path in sorted(installed, key=lambda path: (not _LIKELY.search(path), "regular" not in path.lower(), path)):
        with suppress(OSError, RuntimeError):  # not every font file can be used
            font = FT2Font(path)
            if (rest := _lacking(font, lacking)) != lacking:
                font_manager.fontManager.addfont(path)
                families, lacking = [*families, font.family_name], rest
        if not lacking:
            break
    return families, "".join(sorted(lacking))


def _lacking(font: FT2Font, characters: set[str]) -> set[str]:
    return {character for character in characters if not font.get_char_index(ord(character))}
