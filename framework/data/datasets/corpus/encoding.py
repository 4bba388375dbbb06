"""Tokenizing documents of any length, a piece at a time."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from framework.data.datasets.corpus.reading import Fragment
from framework.errors import UsageError

PIECE = 2**17  # characters. A tokenizer needs about a hundred times the memory of its text.
_CONTEXT = 512  # characters on each side of a cut
_TRIES = 32
_END_OF_WORD = re.compile(r"(?<=\S)\s")


class Piece(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    context: str  # the text just before it. The first part has none.
    line: int
    text_hash: int | None  # of the whole document, with its last part. It decides what a stored run holds out.
    share_read: float


class Encoder:
    """A document's tokens are what the tokenizer puts before any text, the text's own, and one end token."""

    def __init__(self, tokenizer: Any) -> None:
        self._end = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        if self._end is None:
            raise UsageError(
                "The tokenizer has no token to end a document with. Give it one, with "
                'tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"}), and name the folder that you save it to.'
            )
        sample = tokenizer("a", return_special_tokens_mask=True)
        mask = sample["special_tokens_mask"]
        self._start = sample["input_ids"][: mask.index(0) if 0 in mask else 0]
        self._json, self._kind = tokenizer.backend_tokenizer.to_str(), type(tokenizer.backend_tokenizer)
        self.identity = hashlib.sha256(self._json.encode()).hexdigest(), self._start, self._end

    @functools.cached_property
    def _backend(self) -> Any:
        """A copy that gives all of a text, the same each time, and takes nothing in it for a special token."""
        described = json.loads(self._json) | {"truncation": None, "padding": None, "post_processor": None}
        model = described["model"]
        if model.get("dropout"):
            model["dropout"] = None
        for token in described["added_tokens"]:
            token["special"] |= token["id"] == self._end
            # Unigram would still find them among its own pieces. So they get names that no text has.
            if token["special"] and model["type"] == "Unigram" and token["id"] < len(model["vocab"]):
                token["content"] = model["vocab"][token["id"]][0] = f"\U0010ffff{token['id']}\U0010ffff"
        backend = self._kind.from_str(json.dumps(described))
        backend.encode_special_tokens = True
        return backend

    @functools.cached_property
    def dtype(self) -> str:
        return "<u2" if max(self._end, *self._backend.get_vocab().values()) < 2**16 else "<u4"

    def _ids(self, texts: list[str]) -> list[list[int]]:
        """Both methods let go of the GIL. The newer one spares the work of finding each token's place."""
        encode = getattr(self._backend, "encode_batch_fast", self._backend.encode_batch)
        return [encoding.ids for encoding in encode(texts, add_special_tokens=False)]

    def encode(self, pieces: Sequence[Piece]) -> tuple[npt.NDArray[Any], list[int]]:
        """All their tokens, and how many each has."""
        rows = self._ids([piece.context + piece.text for piece in pieces])
        for piece, ids in zip(pieces, rows, strict=True):
            if piece.context:
                del ids[: len(self._ids([piece.context])[0])]
            else:
                ids[:0] = self._start
            if piece.text_hash is not None:
                ids.append(self._end)
        lengths = list(map(len, rows))
        return np.fromiter(itertools.chain.from_iterable(rows), self.dtype, sum(lengths)), lengths

    def pieces(self, fragments: Iterable[Fragment]) -> Iterator[Piece]:
        """A document with nothing but white space gives none."""
        rest, context, digest = "", "", hashlib.sha256()
        for text, line, is_last, share_read in fragments:
            digest.update(text.encode())
            rest, start = rest + text, 0
            while len(rest) - start > 2 * PIECE:
                cut = self._cut(rest, start + PIECE)
                yield Piece(rest[start:cut], context, line, None, share_read)
                context, start = rest[cut - _CONTEXT : cut], cut
            rest = rest[start:]
            if is_last:
                if context or rest.strip():
                    yield Piece(rest, context, line, int.from_bytes(digest.digest()[:4], "little"), share_read)
                rest, context, digest = "", "", hashlib.sha256()

    def _cut(self, text: str, start: int) -> int:
        """A place soon after `start` at which the text that follows changes no token before it."""
        word_ends = (found.start() for found in _END_OF_WORD.finditer(text, start, start + PIECE // 2))
        for place in itertools.chain(itertools.islice(word_ends, _TRIES), range(start, start + _TRIES)):
            before, across = self._ids([text[place - _CONTEXT : place], text[place - _CONTEXT : place + _CONTEXT]])
            if across[: len(before)] == before:
                return place
        return start
