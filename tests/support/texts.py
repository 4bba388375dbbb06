"""Trainers that log text, and reading it back."""

import json

from tests.support import toy

# What a model may write, and how a page or a tracker should show it.
_MARKUP = (
    "</script></td></table><script>document.title = 'run'</script><img src=x onerror=\"document.title = 'run'\">\n\n"
    "# **not bold** | [a](b) `c` &amp; {{ 1 + 1 }} <!--\n    indented 答\n```"
)
WRITTEN, SHOWN = _MARKUP + "\x00\x1b[31m\ud800\u202e\r\n.", _MARKUP + "\\x00\\x1b[31m\\ud800\\u202e\n."


class Talking(toy.Toy):
    def compute_loss(self, batch):
        terms = super().compute_loss(batch)
        self.log_text("answers", [{"step": self.num_iterations + 1, "fit": terms["fit"]}])
        return terms

    def eval_step(self, batch):
        self.log_text("answers", f"at {self.num_iterations}")
        return super().eval_step(batch)


class Hostile(Talking):
    def after_step(self):
        super().after_step()
        if self.is_due(5):
            rows = [{"<b>answer": WRITTEN, "reward": float("nan")}, {"<b>answer": "fine", "reward": 0.5}]
            self.log_text("odd 答", rows)


def texts(folder):
    """For each file, the iteration and the rows of each line."""
    root = folder / "predictions"
    return {
        str(file.relative_to(root)).removesuffix(".text.jsonl"): [
            (line["iter"], line["rows"]) for line in map(json.loads, file.read_bytes().splitlines())
        ]
        for file in root.rglob("*.text.jsonl")
        if not file.is_relative_to(root / "earlier")
    }
