"""Tiny Shakespeare, or any text, as characters or as a Hugging Face tokenizer's tokens."""

import hashlib
import os
import re
from pathlib import Path

import numpy as np

from samerun import UsageError
from samerun.data.datasets import TokenWindows
from samerun.tasks.language_model import load_tokenizer

_WHERE = "input.txt from github.com/karpathy/char-rnn, under data/tinyshakespeare"


def read_text(root: str | Path | None) -> str:
    file = Path(root or "") / "input.txt"
    try:
        return file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{file} is not there as UTF-8 text ({error}). Get {_WHERE}, and --set data.root=FOLDER."
        ) from None


class Alphabet(list[str]):
    """As much of a tokenizer as `predict` and `replay` need to show text."""

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return "".join(self[number] for number in ids)


class Characters(TokenWindows):
    """Characters are numbered in sorted order. The ids are written to the user's cache once, and mapped from there."""

    def __init__(
        self, context: int, span: tuple[float, float], stride: int | None = None, root: Path | None = None
    ) -> None:
        text = read_text(root).encode("utf-32-le")
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samerun"
        file = cache / f"characters-{hashlib.sha256(text).hexdigest()[:16]}.bin"
        alphabet, ids = np.unique(np.frombuffer(text, "<u4"), return_inverse=True)
        self.vocabulary, self.tokenizer = len(alphabet), Alphabet(map(chr, alphabet))
        if not file.exists():
            cache.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}")  # several ranks may be at this together
            ids.astype(np.uint32).tofile(draft)
            draft.replace(file)
        super().__init__(file, context, stride, span, dtype="uint32")


def speeches(tokenizer: str, longest: int, span: tuple[float, float], root: Path | None = None) -> list[list[int]]:
    """Each paragraph's tokens, cut to `longest`: samples of uneven length."""
    paragraphs = re.split(r"\n\s*\n", read_text(root).strip())
    chosen = paragraphs[int(span[0] * len(paragraphs)) : int(span[1] * len(paragraphs))]
    return load_tokenizer(tokenizer)(chosen, truncation=True, max_length=longest)["input_ids"]  # type: ignore[no-any-return]
