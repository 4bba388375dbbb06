"""A conversation as a tokenizer's template writes it, and which of its tokens are the assistant's."""

import re
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

Message = dict[str, Any]
# Some templates write today's date, and a run that is resumed tomorrow would then have other samples.
_TODAY = datetime(2025, 1, 1)
_WRITES_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_MARKS_ANSWERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def tokens(self, messages: list[Message], answers: Sequence[int], tools: Any) -> tuple[list[int], list[bool]]:
        """The ids, and whether each is in one of the messages at the places `answers`. With none, it awaits one.

        Raises ValueError if they cannot be told.
        """
        of_assistant = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
        if answers and list(answers) == of_assistant and _MARKS_ANSWERS.search(str(self._tokenizer.chat_template)):
            marked = self._apply(messages, tools, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
            if any(marked.get("assistant_masks", ())):
                return marked["input_ids"], list(map(bool, marked["assistant_masks"]))
        text = self._text(messages, tools, awaits_answer=not answers)
        return self._marked(text, list(self._spans(text, messages, answers, tools)), add_special_tokens=False)

    def plain_tokens(self, prompt: str, completion: str | None) -> tuple[list[int], list[bool]]:
        """For a model with no template: the two texts joined, and then the token that ends a text."""
        text = prompt + (completion or "")
        ids, marks = self._marked(text, [range(len(prompt), len(text))] if completion else [], add_special_tokens=True)
        end = self._tokenizer.eos_token_id
        if ids and ids[-1] == end:
            ids, marks = ids[:-1], marks[:-1]
        return (ids, marks) if completion is None or end is None else ([*ids, end], [*marks, True])

    def _marked(self, text: str, spans: list[range], add_special_tokens: bool) -> tuple[list[int], list[bool]]:
        """The text is tokenized whole, because a token may lie across the start of an answer."""
        found = self._tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
        marks = [
            any(span.start < end <= span.stop or (start in span and end > 0) for span in spans)
            for start, end in found["offset_mapping"]
        ]
        return found["input_ids"], marks

    def _spans(self, text: str, messages: list[Message], answers: Sequence[int], tools: Any) -> Iterator[range]:
        """An answer is what the template adds for it to the prompt for it, the end of the turn included."""
        for place in answers:
            prompt = self._text(messages[:place], tools, awaits_answer=True) if place else ""
            through = self._text(messages[: place + 1], tools) if place + 1 < len(messages) else text
            if prompt and text.startswith(through) and through.startswith(prompt):
                yield range(len(prompt), len(through))
                continue
            # Some templates write a turn differently while it is the last, or drop its reasoning once it is not.
            content = str(messages[place].get("content") or "").rpartition("</think>")[2].strip()
            shared = _shared_length(prompt, text)
            if not content or (found := text.find(content, shared)) < 0 or content not in through:
                raise ValueError(
                    f"the template changes message {place + 1}, so its tokens cannot be found. Give a "
                    '"template" that puts each answer between {% generation %} and {% endgeneration %}'
                )
            stop = found + len(content)
            ending = _shared_length(through.rpartition(content)[2], text[stop:])
            yield range(shared if prompt and shared == len(prompt) else found, stop + ending)

    def _text(self, messages: list[Message], tools: Any, awaits_answer: bool = False) -> str:
        return str(self._apply(messages, tools, tokenize=False, add_generation_prompt=awaits_answer))

    def _apply(self, messages: list[Message], tools: Any, **options: Any) -> Any:
        options |= {"tools": tools} if tools else {}
        if isinstance(template := self._tokenizer.chat_template, str):
            options["chat_template"] = _WRITES_DATE.sub(lambda call: repr(_TODAY.strftime(call[2])), template)
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template may raise anything
            raise ValueError(f"the tokenizer's template refuses it: {str(error).rstrip('.')}. Correct it") from None


def _shared_length(one: str, other: str) -> int:
    """Of their start."""
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
