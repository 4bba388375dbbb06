"""Writes trainers/data/dates: made-up sentences with a date in them, and that date in ISO 8601."""

import json
import random
from datetime import date, timedelta
from pathlib import Path

SENTENCES = ("We met on {}.", "The invoice is due on {}.", "She was born on {}.", "On {}, the bridge was opened.")
FORMS = ("{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0.year}", "{0:%A}, {0.day} {0:%b %Y}", "{0.day}.{0.month}.{0.year}")
FOLDER = Path(__file__).parents[1] / "trainers/data/dates"


def sentences(draw: random.Random, count: int) -> list[tuple[str, date]]:
    """No date comes twice."""
    days = [date(1950, 1, 1) + timedelta(number) for number in draw.sample(range(30_000), count)]
    return [(draw.choice(SENTENCES).format(draw.choice(FORMS).format(day)), day) for day in days]


def mistaken(draw: random.Random, day: date) -> str:
    """With the day and the month swapped, with a neighbouring month, or in another format."""
    month = (day.month + draw.choice((0, -2))) % 12 + 1
    mistakes = (
        f"{day:%Y-%d-%m}",
        f"{day.year}-{month:02}-{day:%d}",
        f"{day:%d-%m-%Y}",
        f"{day:%B} {day.day}, {day.year}",
    )
    return draw.choice([text for text in mistakes if text != str(day)])


def write(name: str, rows: list[dict[str, str]]) -> None:
    for split, part in (("train", rows[:400]), ("val", rows[400:])):
        (FOLDER / f"{name}{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    write("", [{"prompt": text, "completion": str(day)} for text, day in sentences(random.Random(0), 448)])
    draw, system = random.Random(1), "Answer with the date as YYYY-MM-DD."
    pairs = [(text, str(day), mistaken(draw, day)) for text, day in sentences(draw, 500)]
    write("pairs_", [{"system": system, "prompt": text, "chosen": good, "rejected": bad} for text, good, bad in pairs])
