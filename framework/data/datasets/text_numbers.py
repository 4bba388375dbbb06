"""Telling the numbers among texts."""

import re

PLAIN_NUMBERS = "Store plain numbers, like -1234.5: with a point for decimals, and with no unit or other separator."

_SIGN = r"[-+\N{MINUS SIGN}%‰$€£¥₹()\s]*"
_FORMATTED = re.compile(rf"{_SIGN}[.,]?\d+([.,'\N{{RIGHT SINGLE QUOTATION MARK}}\s]\d+)*([eE][-+]?\d+)?{_SIGN}")


def is_plain_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return "_" not in text  # Python would read the label 1_2 as 12


def looks_like_number(text: str) -> bool:
    """Also as a spreadsheet may show one: 12%, $1,200, 1.234,5 or (40)."""
    return is_plain_number(text) or _FORMATTED.fullmatch(text) is not None
