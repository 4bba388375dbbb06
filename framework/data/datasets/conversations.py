"""Reading a file of conversations, as ids and as marks on the tokens to train on."""

import lzma
import zlib
from collections.abc import Iterator, Sequence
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

_NOT_JSON = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")


def read_samples(file: Path, tokenizer: Any, to_predict: bool) -> Iterator[tuple[int, Sample]]:
    """Each with the line on which its row begins. `to_predict` lets a row lack its answer, and marks only the last."""
    template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
    for line, row in _rows(file):
        note_background_progress()
        try:
            samples = _samples(row, tokenizer, template, to_predict)
        except ValueError as error:
            raise UsageError(f"Line {line} of {file}: {error}.") from None
        for sample in samples:
            yield line, sample


def _rows(file: Path) -> Iterator[tuple[int, Row]]:
    if suffix_of(file) in _NOT_JSON:
        raise UsageError(f"The chat dataset reads JSON and JSONL, and {file} is neither. Save its rows as JSONL.")
    try:
        with open_text(file, newline=None) as stream:
            yield from JsonRows(stream, file).rows()
    except (OSError, EOFError, RecursionError, lzma.LZMAError, zlib.error) as error:
        raise UsageError(f"{file} does not read as JSON: {error}. Check that the file is complete.") from None


def _samples(row: Row, tokenizer: Any, template: ChatTemplate | None, to_predict: bool) -> list[Sample]:
    row = {key: value for key, value in row.items() if value is not None}
    if template is None and (texts := plain_texts(row)):
        samples = [plain_sample(tokenizer, *texts)]
    else:
        conversation, first = conversation_of(row)
        if template is None:
            raise ValueError('it has messages, and the tokenizer has no chat template. Give the dataset a "template"')
        messages, answers = conversation.messages, Answers(template, conversation)
        if to_predict:
            samples = [answers.to_predict(has_answer=len(messages) > first and messages[-1]["role"] == "assistant")]
        else:
            samples = answers.to_train(_trained_places(messages, first))
    if not (samples and all(sample.ids if to_predict else any(sample.is_answer[1:]) for sample in samples)):
        raise ValueError('it has no answer to train on. Add a "completion" or a message of the assistant, or remove it')
    return samples


def _trained_places(messages: Sequence[Message], first: int) -> list[int]:
    """As in OpenAI's files, an answer with the weight 0 is only context."""
    places = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
    if any(messages[n].get("weight", 1) not in (0, 1) for n in places):
        raise ValueError('the "weight" of a message should be 0 or 1')
    return [n for n in places if messages[n].get("weight", 1)]
