"""Reading conversations from JSONL, as ids and as marks on the tokens to train on."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from framework.distributed.watchdog import note_background_progress
from framework.errors import UsageError, abridge, suggest
from framework.huggingface.answers import Message, Template

_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_LONGEST_LINE = 2**26  # characters
_FORMS = 'Give it "messages", or "prompt" and "completion"'


class Conversation(NamedTuple):
    line: int
    ids: list[int]
    is_answer: list[bool]


def read_conversations(file: Path, tokenizer: Any, to_predict: bool) -> Iterator[Conversation]:
    """`to_predict` lets a row lack its answer, and marks only the last."""
    template = Template(tokenizer)
    for line, text in _lines(file):
        note_background_progress()
        try:
            ids, is_answer = _tokens(_parse(text), template, bool(tokenizer.chat_template), to_predict)
        except ValueError as error:
            raise UsageError(f"Line {line} of {file}: {error}.") from None
        yield Conversation(line, ids, is_answer)


def _lines(file: Path) -> Iterator[tuple[int, str]]:
    try:
        with file.open(encoding="utf-8-sig") as stream:
            for number, text in enumerate(iter(lambda: stream.readline(_LONGEST_LINE), ""), start=1):
                if len(text) == _LONGEST_LINE:
                    raise UsageError(f"Line {number} of {file} is over {_LONGEST_LINE:,} characters. Split it.")
                if text.strip():
                    yield number, text
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"{file} does not read as text in UTF-8 ({error}). Save it so, uncompressed.") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise ValueError(f"it is not JSON ({cause}). Write each conversation as one object on one line") from None
    if not isinstance(row, dict):
        raise ValueError(f"it is a {type(row).__name__}, not an object. {_FORMS}")
    return {key: value for key, value in row.items() if value is not None}


def _tokens(
    row: dict[str, Any], template: Template, has_template: bool, to_predict: bool
) -> tuple[list[int], list[bool]]:
    if "messages" not in row and "prompt" not in row:
        raise ValueError(f"it has the keys {abridge(map(repr, row), 6) or 'none'}. {_FORMS}")
    if "messages" in row and "completion" in row:
        raise ValueError('it has both "messages" and "completion". Make the completion the last message')
    prompt, completion = row.get("messages", row.get("prompt")), row.get("completion")
    if not has_template and "messages" not in row and isinstance(prompt, str) and isinstance(completion, str | None):
        ids, is_answer = template.plain_tokens(prompt, completion)
    elif not has_template:
        raise ValueError('it has messages, and the tokenizer has no chat template. Give the dataset a "template"')
    else:
        messages = _messages(prompt, None if "messages" in row else "user")
        first = 0 if "messages" in row else len(messages)
        messages += [] if completion is None else _messages(completion, "assistant")
        answers = _answers(messages, first, to_predict)
        tools = json.loads(row["tools"]) if isinstance(row.get("tools"), str) else row.get("tools")
        ids, is_answer = template.tokens(messages, answers, tools)
    if not ids or not (to_predict or any(is_answer[1:])):
        raise ValueError('it has no answer to train on. Add a "completion" or a message of the assistant, or remove it')
    return ids, is_answer


def _answers(messages: Sequence[Message], first: int, to_predict: bool) -> list[int]:
    """Their places. As in OpenAI's files, one with the weight 0 is only context."""
    places = [n for n in range(first, len(messages)) if messages[n]["role"] == "assistant"]
    if to_predict:
        return [n for n in places if n == len(messages) - 1]
    if any(messages[n].get("weight", 1) not in (0, 1) for n in places):
        raise ValueError('the "weight" of a message should be 0 or 1')
    return [n for n in places if messages[n].get("weight", 1)]


def _messages(given: Any, role_of_text: str | None) -> list[Message]:
    if isinstance(given, str) and role_of_text:
        return [{"role": role_of_text, "content": given}]
    if not (isinstance(given, list) and given and all(isinstance(m, dict) and "role" in m for m in given)):
        raise ValueError(f'{str(given)[:60]} should be a list like [{{"role": "user", "content": "Hi"}}]')
    return [_checked({key: value for key, value in message.items() if value is not None}) for message in given]


def _checked(message: Message) -> Message:
    if message["role"] not in _ROLES:
        raise ValueError(f"it has the role {message['role']!r}. {suggest(message['role'], _ROLES)}".rstrip("."))
    content = message.get("content", "" if "tool_calls" in message else None)
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f'the "content" of a message should be text, not {str(content)[:60]}. Put it in quotes')
    return message | {"content": content}
