"""Reading a file of conversations, as ids and as marks on the tokens to train on."""

import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.data.datasets.chat_rows import Row, conversation_of, plain_texts
from framework.data.datasets.json_rows import JsonRows
from framework.data.datasets.text_files import open_text, suffix_of
from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError
from framework.huggingface.answers import Answers, Sample, plain_sample
from framework.huggingface.chat_template import ChatTemplate
from framework.huggingface.markers import Message

SamplesOfRow = Callable[[Row], list[Sample]]  # it raises ValueError
_NOT_JSON = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")
_NO_ANSWER = 'it has no answer to train on. Add a "completion" or a message of the assistant, or remove it'


def read_samples(file: Path, samples_of: SamplesOfRow) -> Iterator[tuple[int, Sample]]:
    """Each with the line on which its row begins."""
    for line, row in read_rows(file):
        note_background_progress()
        try:
            samples = samples_of(row)
        except ValueError as error:
            raise UsageError(f"Line {line} of {file}: {error}.") from None
        for sample in samples:
            yield line, sample


def read_rows(file: Path) -> Iterator[tuple[int, Row]]:
    if suffix_of(file) in _NOT_JSON:
        raise UsageError(f"This dataset reads JSON and JSONL, and {file} is neither. Save its rows as JSONL.")
    try:
        with open_text(file, newline=None) as stream:
            yield from JsonRows(stream, file).rows()
    except (OSError, EOFError, RecursionError, lzma.LZMAError, zlib.error) as error:
        raise UsageError(f"{file} does not read as JSON: {error}. Check that the file is complete.") from None


def without_nulls(row: Row) -> Row:
    return {key: value for key, value in row.items() if value is not None}


class RowReader:
    """Tokenizes rows, with the tokenizer's chat template if it has one. Its methods raise ValueError."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    @cached_property
    def _template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise ValueError('it has messages, and the tokenizer has no chat template. Give the dataset a "template"')
        return ChatTemplate(self.tokenizer)

    def is_plain(self, row: Row) -> bool:
        """Whether its texts are simply joined."""
        return not self.tokenizer.chat_template and plain_texts(row) is not None

    def refuse_misread(self, row: Row, keys: Iterable[str], gets_template: bool = True) -> None:
        """What would be taken for a plain text under these keys, or would be left out."""
        for key in (key for key in ("image", "images") if row.get(key) not in (None, "", [])):
            raise ValueError(f'it has "{key}", and the model would get only its texts. Rename that column, or drop it')
        for key, text in ((key, row[key]) for key in keys if isinstance(row.get(key), str)):
            if _MESSAGES_AS_TEXT.match(text):
                raise ValueError(f'its "{key}" is a list of messages inside a text. Store the rows as JSONL or Parquet')
            closing = self._template.answer_end.if_followed if gets_template and self.tokenizer.chat_template else ""
            if closing and self._template.is_token(closing) and closing in text:
                raise ValueError(
                    f'its "{key}" has {closing} in it, so the chat template would be applied twice. Give it as a list '
                    'of messages, or set the dataset\'s "template" to False'
                )

    def to_train(self, row: Row) -> list[Sample]:
        if self.is_plain(row := without_nulls(row)):
            samples = [plain_sample(self.tokenizer, row["prompt"], row.get("completion"))]
        else:
            conversation, first = conversation_of(row)
            samples = Answers(self._template, conversation).to_train(_trained_places(conversation.messages, first))
        if not (samples and all(any(sample.is_answer[1:]) for sample in samples)):
            raise ValueError(_NO_ANSWER)
        return samples

    def to_predict(self, row: Row) -> list[Sample]:
        """One sample. The row may lack its answer, and only the last is marked."""
        if self.is_plain(row := without_nulls(row)):
            sample = plain_sample(self.tokenizer, row["prompt"], row.get("completion"))
        else:
            conversation, first = conversation_of(row)
            has_answer = len(conversation.messages) > first and conversation.messages[-1]["role"] == "assistant"
            sample = Answers(self._template, conversation).to_predict(has_answer)
        if not sample.ids:
            raise ValueError(_NO_ANSWER)
        return [sample]


def _trained_places(messages: Sequence[Message], first: int) -> list[int]:
    """As in OpenAI's files, an answer with the weight 0 is only context."""
    places = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
    if any(messages[n].get("weight", 1) not in (0, 1) for n in places):
        raise ValueError('the "weight" of a message should be 0 or 1')
    return [n for n in places if messages[n].get("weight", 1)]
