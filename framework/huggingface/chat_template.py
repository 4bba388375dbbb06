"""A tokenizer's chat template, and what it wants and writes, as learnt from trying it on a few small conversations."""

import json
import re
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

from framework.huggingface.markers import TAG, Conversation, Message

# Some templates write today's date, and a run that is resumed tomorrow would then have other samples.
_TODAY = datetime(2025, 1, 1)
_WRITES_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARKS_ANSWERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_REASONING_IN_TEXT = re.compile(r"\s*<think>\n*(.*?)\n*</think>\n*(.*)", re.DOTALL)
_USUAL_ROLE = {"developer": "system", "ipython": "tool"}

_QUESTION = {"role": "user", "content": "zqxjQ"}
_ANSWER = {"role": "assistant", "content": "zqxjA"}
_NEXT_QUESTION = {"role": "user", "content": "zqxjN"}
_FUNCTION = {"name": "look", "arguments": {"at": "zqxjA"}}
_CALL = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "id": "a" * 9, "function": _FUNCTION}]}
_RESULT = {"role": "tool", "content": "zqxjN", "name": "look", "tool_call_id": "a" * 9}


class TemplateError(ValueError):
    """The template raised an error."""


class TurnEnd(NamedTuple):
    """The text that closes an answer, usually one token. Either may be empty, if the template writes none."""

    if_last: str
    if_followed: str


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._jinja = tokenizer, tokenizer.chat_template
        self.marks_answers = bool(_MARKS_ANSWERS.search(str(self._jinja)))
        if isinstance(self._jinja, str):
            self._jinja = _WRITES_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), self._jinja)
        self._added: dict[str, int] = {text: n for text, n in tokenizer.get_added_vocab().items() if text.strip()}
        unusual = sorted((text for text in self._added if not re.fullmatch(TAG, text)), key=len, reverse=True)
        self._tag = re.compile("|".join([*map(re.escape, unusual), TAG]))
        self._unit = re.compile(f"{self._tag.pattern}|.", re.DOTALL)

        self._wants_parts, self._wants_json, self._roles = False, False, dict[str, str]()
        if "zqxjQ" not in self._try(_QUESTION, _ANSWER):
            self._wants_parts = True  # for the next try, and for good only if the text then comes through
            self._wants_parts = "zqxjQ" in self._try(_QUESTION, _ANSWER)
        with_dict = self._try(_QUESTION, _CALL)
        self._wants_json = "zqxjA" not in with_dict or "{'at'" in with_dict
        for role, usual in _USUAL_ROLE.items():
            message = _RESULT | {"role": role}
            if "zqxjN" not in self._try(*([message, _QUESTION] if usual == "system" else [_QUESTION, _CALL, message])):
                self._roles[role] = usual

    @cached_property
    def _with_reasoning(self) -> str:
        return self._try(_QUESTION, _ANSWER | {"reasoning_content": "zqxjR"})

    def with_reasoning_apart(self, message: Message) -> Message:
        """Reasoning that stands in an answer's text goes where this template has a place for it, if it has one."""
        found = _REASONING_IN_TEXT.fullmatch(message["content"]) if message["role"] == "assistant" else None
        if not found or "reasoning_content" in message or "zqxjR" not in self._with_reasoning:
            return message
        return message | {"content": found[2]} | ({"reasoning_content": found[1]} if found[1] else {})

    def render(self, conversation: Conversation, end: int | None = None, awaits_answer: bool = False) -> str:
        """The text of the messages before `end`."""
        return str(self._apply(conversation, end, tokenize=False, add_generation_prompt=awaits_answer))

    def own_marks(self, conversation: Conversation) -> list[bool]:
        """For each token, whether the template has it in a `generation` block. Empty if transformers cannot tell."""
        found = self._apply(conversation, None, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return list(map(bool, found.get("assistant_masks", ())))

    def _apply(self, conversation: Conversation, end: int | None, **options: Any) -> Any:
        messages = list(map(self._adapted, conversation.messages[:end]))
        if conversation.tools:
            options["tools"] = conversation.tools
        if isinstance(self._jinja, str):
            options["chat_template"] = self._jinja
        try:
            return self.tokenizer.apply_chat_template(messages, **{**conversation.variables, **options})
        except Exception as error:  # a template may raise anything
            raise TemplateError(f"the chat template refuses it: {str(error).rstrip('.')}. Correct it") from None

    def _adapted(self, message: Message) -> Message:
        """In the form that this template reads."""
        adapted = message | {"role": self._roles.get(message["role"], message["role"])}
        if self._wants_parts:
            adapted["content"] = [{"type": "text", "text": message["content"]}]
        if "reasoning_content" in message:
            adapted["thinking"] = adapted["reasoning"] = message["reasoning_content"]
        if self._wants_json and "tool_calls" in message:
            adapted["tool_calls"] = list(map(_with_json_arguments, message["tool_calls"]))
        return adapted

    def _try(self, *messages: Message, awaits_answer: bool = False) -> str:
        with suppress(TemplateError):
            return self.render(Conversation(list(messages)), awaits_answer=awaits_answer)
        return ""

    def _after_answer(self, *messages: Message) -> str:
        """What the template writes between the text of an answer and that of the next message, or the end."""
        return self._try(_QUESTION, *messages).partition("zqxjA")[2].partition("zqxjN")[0]

    def shared_length(self, one: str, other: str) -> int:
        """The length of their common start, which never ends within a tag."""
        if one.startswith(other) or other.startswith(one):
            return min(len(one), len(other))
        pairs = zip(self._unit.finditer(one), self._unit.finditer(other), strict=False)
        return next((a.start() for a, b in pairs if a[0] != b[0]), 0)

    @cached_property
    def always_awaits_answer(self) -> bool:
        """Whether it begins another answer at the end of every conversation, as some of Llama 3's do."""
        after_question = self._try(_QUESTION, awaits_answer=True).partition("zqxjQ")[2]
        return len(self._tag.findall(after_question)) > 1 and self._after_answer(_ANSWER) == after_question

    @cached_property
    def ends_with_line_break(self) -> bool:
        """Whether a line break after the token that closes a turn is still a part of that turn."""
        last = self._after_answer(_ANSWER)
        return last.strip() != "" and f"{self.answer_end.if_followed}\n" in self._after_answer(_ANSWER, _NEXT_QUESTION)

    @cached_property
    def answer_end(self) -> TurnEnd:
        last, followed = self._after_answer(_ANSWER), self._after_answer(_ANSWER, _NEXT_QUESTION)
        shared = last[: self.shared_length(last, followed)]
        if self.always_awaits_answer:
            return TurnEnd(*[self._first_tag(last)] * 2)
        if shared.strip():
            return TurnEnd(*[self._last_tag(shared) or shared.strip()] * 2)
        # GLM closes no turn: the token of the next role does. Others close the last turn with a token of its own.
        return TurnEnd(self._last_tag(last) or self._first_tag(followed), self._first_tag(followed))

    @cached_property
    def call_end(self) -> TurnEnd:
        """For an answer that calls a tool."""
        last, followed = self._after_answer(_CALL), self._after_answer(_CALL, _RESULT)
        if not last or (self.answer_end.if_last and self.answer_end.if_last in last):
            return self.answer_end
        if not self._after_answer(_ANSWER).strip():
            return TurnEnd(*[self._first_tag(followed[self.shared_length(last, followed) :])] * 2)
        return TurnEnd(*[self._last_tag(last)] * 2)

    def _first_tag(self, text: str) -> str:
        found = self._tag.match(text.lstrip())
        return found[0] if found else ""

    def _last_tag(self, text: str) -> str:
        return str(["", *self._tag.findall(text)][-1])

    def is_token(self, text: str) -> bool:
        return text in self._added

    def without_turn_end(self, answer: str) -> str:
        """If the text that closes a turn is no token, the model writes it out before it stops."""
        closing = self.answer_end.if_last
        return answer.rstrip().removesuffix(closing) if closing and answer.rstrip().endswith(closing) else answer

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens with which a model that was trained on this template ends its turn."""
        within_answer = self._with_reasoning.partition("zqxjR")[2].partition("zqxjA")[0]
        ends = dict.fromkeys((*self.answer_end, *self.call_end))
        return [self._added[end] for end in ends if self.is_token(end) and end not in within_answer]


def _with_json_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": arguments}}


def stop_ids(tokenizer: Any, generation_config: Any) -> list[int]:
    """Where generation should end: at the model's own stop tokens, the tokenizer's, and those of its chat template.

    A base model that is tuned to chat learns to end its turn with a token that its own files do not name.
    """
    own = getattr(generation_config, "eos_token_id", None)
    ids = [*(own if isinstance(own, list) else [own]), getattr(tokenizer, "eos_token_id", None)]
    if getattr(tokenizer, "chat_template", None):
        ids += ChatTemplate(tokenizer).stop_ids
    return [token for token in dict.fromkeys(ids) if token is not None]
