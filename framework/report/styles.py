"""How each run is drawn. No two have the same colour, and beyond the tenth they differ in dashes and markers too."""

import colorsys
from dataclasses import dataclass

_FIRST = ("2563eb", "ea580c", "16a34a", "9333ea", "dc2626", "0891b2", "ca8a04", "db2777", "374151", "65a30d")
_DASHES = ("", "7,3", "2,2", "8,2,2,2", "13,4")  # pixels on and off
_SYMBOLS = {"circle": "●", "square": "■", "triangle-up": "▲", "triangle-down": "▼", "cross": "✚"}


@dataclass(frozen=True)
class Style:
    colour: str
    dashes: str = ""
    symbol: str = "circle"

    @property
    def line(self) -> dict[str, object]:
        """For Plotly."""
        return {"color": self.colour, "dash": f"{self.dashes.replace(',', 'px,')}px" if self.dashes else "solid"}

    @property
    def glyph(self) -> str:
        return _SYMBOLS[self.symbol]


GREY = Style("#9ca3af")


def style(number: int) -> Style:
    turn = number // len(_FIRST) % len(_DASHES)
    if number < len(_FIRST):
        return Style(f"#{_FIRST[number]}")
    channels = colorsys.hls_to_rgb(0.618034 * number % 1, (0.28, 0.46, 0.37)[number % 3], 0.75)  # hues far apart
    return Style("#" + bytes(round(255 * value) for value in channels).hex(), _DASHES[turn], list(_SYMBOLS)[turn])
