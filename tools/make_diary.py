"""Writes trainers/data/diary: made-up questions about a day, and that day's entry in a diary with ISO 8601 dates.

Each day of four years is in one split only. An entry's words are drawn apart from its question, so only the date links
the two.
"""

import json
import random
from datetime import date, timedelta
from pathlib import Path

QUESTIONS = ("What happened on {}?", "Show me {}.", "Any news from {}?", "notes for {}")
FORMS = ("{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0.year}", "{0.day} {0:%b %Y}", "{0:%b} {0.day} {0.year}")
EVENTS = ("rain all day", "paid the rent", "went swimming", "a long meeting", "dinner at home", "missed the train")

if __name__ == "__main__":
    draw, folder = random.Random(0), Path(__file__).parents[1] / "trainers/data/diary"
    days = [date(2020, 1, 1) + timedelta(number) for number in draw.sample(range(1461), 1461)]
    rows = [
        {
            "query": draw.choice(QUESTIONS).format(draw.choice(FORMS).format(day)),
            "entry": f"{day}: {draw.choice(EVENTS)}",
        }
        for day in days
    ]
    folder.mkdir(exist_ok=True)
    for split, part in (("train", rows[:768]), ("val", rows[768:961]), ("test", rows[961:])):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
