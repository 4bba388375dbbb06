"""From a row with a chosen and a rejected answer to a sample for each. It raises ValueError."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any

from framework.data.datasets.chat_rows import Row, conversation_of, messages_of
from framework.data.datasets.conversations import RowReader, without_nulls
from framework.errors import abridge
from framework.huggingface.answers import Sample, plain_sample
from framework.huggingface.markers import Message

SIDES = ("chosen", "rejected")
_PROMPTS = ("prompt", "instruction", "conversations", "conversation", "messages")
_QUESTIONS = ("question", "query", "input", "system", "context")
_BESIDE_MESSAGES = ("system", "system_prompt", "tools", "chat_template_kwargs")


def pair_of(reader: RowReader, row: Row) -> list[Sample]:
    named, row = row.keys(), without_nulls(row)
    if not row.keys() >= set(SIDES):
        raise ValueError(f'it has the keys {abridge(map(repr, row), 6) or "none"}. Give it "chosen" and "rejected"')
    answers = [row[side] for side in SIDES]
    if not all(isinstance(answer, str | list | dict) for answer in answers):
        raise ValueError('its "chosen" and "rejected" should be texts, or lists of messages')
    are_texts = all(isinstance(answer, str) for answer in answers)
    are_whole_texts = are_texts and row.keys().isdisjoint(_PROMPTS)
    reader.refuse_misread(row, ("prompt", *SIDES), gets_template=not are_whole_texts)
    if are_whole_texts:
        samples = _of_whole_texts(reader, answers, named)
    elif are_texts and reader.is_plain(row):
        samples = [plain_sample(reader.tokenizer, row["prompt"], answer) for answer in answers]
    else:
        samples = _of_conversations(reader, row)
    return _from_the_same_token(samples)


def _of_whole_texts(reader: RowReader, texts: Sequence[str], keys: Collection[str]) -> list[Sample]:
    """Each has the prompt and an answer. Nothing says whose turn a word is, so no template applies."""
    if "prompt" in keys:
        raise ValueError('its "prompt" is empty. Fill it in, or remove the row')
    for key in (key for key in _QUESTIONS if key in keys):
        raise ValueError(f'it has no "prompt", so its "{key}" would be left out. Name the question "prompt"')
    prompt = texts[0][: _shared_length(*texts)].removesuffix(" ")
    if not prompt:
        raise ValueError('it has no "prompt", and its two texts do not begin alike. Name the question "prompt"')
    return [plain_sample(reader.tokenizer, prompt, text[len(prompt) :]) for text in texts]


def _of_conversations(reader: RowReader, row: Row) -> list[Sample]:
    sides = [messages_of([row[side]] if isinstance(row[side], dict) else row[side], "assistant") for side in SIDES]
    prompt = _prompt_in_both(sides)
    if prompt:
        sides = [messages[len(prompt) :] for messages in sides]
        prompt = _earlier_turns(row.get("prompt"), prompt) + prompt
    else:
        prompt = _prompt_apart(row)
    beside = {key: row[key] for key in _BESIDE_MESSAGES if key in row}
    samples = []
    for side, messages in zip(SIDES, sides, strict=True):
        found = reader.to_train(beside | {"prompt": prompt, "completion": messages})
        if len(found) > 1:
            raise ValueError(
                f'the chat template rewrites the earlier turns of "{side}", so no one text has them all. Move those '
                'to "prompt", or give another "template"'
            )
        samples += found
    return samples


def _prompt_in_both(sides: Sequence[list[Message]]) -> list[Message]:
    """The messages that both begin with, if they are whole conversations."""
    if all(messages[0]["role"] == "assistant" for messages in sides):
        return []
    prompt = sides[0][: _shared_length(*(messages[:-1] for messages in sides))]
    if not any(message["role"] == "user" for message in prompt):
        raise ValueError('its "chosen" and "rejected" answer different questions. Begin both alike, or remove the row')
    return prompt


def _earlier_turns(given: Any, in_both: list[Message]) -> list[Message]:
    """A "prompt" beside whole conversations mostly repeats a part of them, as UltraFeedback's does."""
    messages = messages_of(given, "user") if given else []
    if all(any(own["content"].strip() in other["content"] for other in in_both) for own in messages):
        return []
    if isinstance(given, list) and messages[-1]["role"] != "user":
        return messages
    raise ValueError('its "prompt" is not the one that "chosen" and "rejected" begin with. Keep one of the two')


def _prompt_apart(row: Row) -> list[Message]:
    key = next((key for key in _PROMPTS if key in row), None)
    if key is None:
        raise ValueError('it has no "prompt", and its answers do not begin with one. Add it')
    keys = ("instruction", "context", "input", "history") if key == "instruction" else (key,)
    messages = conversation_of({key: row[key] for key in keys if key in row})[0].messages
    if messages[-1]["role"] == "assistant":
        raise ValueError(f'its "{key}" ends with an answer already. Take that message out')
    return messages


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def _from_the_same_token(samples: Sequence[Sample]) -> list[Sample]:
    """One answer may merge with the prompt's last token. The other must then be scored on that token too."""
    if not all(any(sample.is_answer[1:]) for sample in samples):
        raise ValueError("one of its answers has no token. Fill it in, or remove the row")
    firsts = [sample.is_answer.index(True) for sample in samples]
    start = min(firsts)
    if start == 0:
        raise ValueError('its prompt has no token of its own. Give it a "prompt" of a word or more')
    if _shared_length(*(sample.ids for sample in samples)) < start:
        return list(samples)
    return [
        Sample(ids, [*marks[:start], *[True] * (first - start), *marks[first:]])
        for (ids, marks), first in zip(samples, firsts, strict=True)
    ]
