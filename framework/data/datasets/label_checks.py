"""Refusing text labels that would become the wrong classes. A user who lists `classes` has said what is meant."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable

from framework.data.datasets.text_numbers import PLAIN_NUMBERS, is_plain_number, looks_like_number
from framework.errors import UsageError

Describe = Callable[[int], str]  # where the sample with this index is, for the start of a message

# As R, pandas, spreadsheets and databases write a missing value. "None" and "?" are too often real classes.
_MISSING = {"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}
_MISSING |= {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}  # a formula that failed
_MANY = 10


def check_are_classes(labels: list[str], describe: Describe) -> None:
    counts = Counter(labels)
    numbers = list(filter(looks_like_number, counts))
    # The second is a quantity whose commonest value is a word, such as "<0.1" or "unknown".
    are_most_rows = sum(counts[label] for label in numbers) > len(labels) / 2
    are_most_values = len(numbers) > 2 * _MANY and len(numbers) >= 0.9 * len(counts)
    if are_most_rows or are_most_values:
        odd = next(label for label in counts if not is_plain_number(label))
        raise UsageError(
            f"The targets are text that looks like numbers. {describe(labels.index(odd))} has the text {odd!r}. "
            f'{PLAIN_NUMBERS} If these are labels, list them in "classes".'
        )
    for label in counts:
        if label in _MISSING:
            raise UsageError(
                f"{describe(labels.index(label))} has the label {label!r}, which usually stands for a missing value. "
                'Give it a label, or take it out. If that is a class, list all the labels in "classes".'
            )
    twins = _groups(counts, _without_style)
    letters = [group for group in twins if all(len(label) == 1 for label in group)]
    if len(letters) >= _MANY:  # an alphabet, in which "a" and "A" are two classes
        twins = [group for group in twins if group not in letters]
    if twins:
        usual, odd = sorted(twins[0], key=lambda label: -counts[label])[:2]
        raise UsageError(
            f"{describe(labels.index(odd))} has the label {odd!r}, and others have {usual!r}. Spell them alike. "
            'If they are two classes, list all the labels in "classes".'
        )


def check_stay_apart(labels: list[str], describe: Describe) -> None:
    """For text that is about to be read as numbers: the codes "1.1" and "1.10" must not become one."""
    spellings = {label.removesuffix(".0"): label for label in dict.fromkeys(labels)}
    if twins := _groups(spellings.values(), lambda label: int(label) if label.isdecimal() else float(label)):
        one, other = twins[0][:2]
        raise UsageError(
            f"{describe(labels.index(other))} has the text {other!r}, and another has {one!r}, which is the same "
            'number. Write them alike. If they are two classes, list all the labels in "classes".'
        )


def _without_style(label: str) -> str:
    """What is left without capitals, wide letters, repeated spaces and a closing period."""
    plain = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    return plain.removesuffix(".") or plain


def _groups(labels: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
    """Of several labels that have the same key."""
    by_key = defaultdict(list)
    for label in labels:
        by_key[key(label)].append(label)
    return [group for group in by_key.values() if len(group) > 1]
