"""Writes trainers/data/dates: made-up sentences with a date in them, and that date in ISO 8601."""

import json
import random
from datetime import date, timedelta
from pathlib import Path

SENTENCES = ("We met on {}.", "The invoice is due on {}.", "She was born on {}.", "On {}, the bridge was opened.")
FORMS = ("{0.day} {0:%B %Y}", "{0:%B} {0.day}, {0.year}", "{0:%A}, {0.day} {0:%b %Y}", "{0.day}.{0.month}.{0.year}")

if __name__ == "__main__":
    draw, folder = random.Random(0), Path(__file__).parents[1] / "trainers/data/dates"
    days = [date(1950, 1, 1) + timedelta(number) for number in draw.sample(range(30_000), 448)]
    rows = [{"prompt": draw.choice(SENTENCES).format(draw.choice(FORMS).format(d)), "completion": str(d)} for d in days]
    folder.mkdir(exist_ok=True)
    for split, part in (("train", rows[:400]), ("val", rows[400:])):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
