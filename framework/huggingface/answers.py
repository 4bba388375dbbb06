"""From a conversation to samples: its tokens, and which of them are the assistant's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from framework.huggingface.chat_template import ChatTemplate
from framework.huggingface.markers import TOOLS, Conversation, Markers, Rendering


class Sample(NamedTuple):
    ids: list[int]
    is_answer: list[bool]


def plain_sample(tokenizer: Any, prompt: str, completion: str | None) -> Sample:
    """For a model with no template: the two texts joined, and then the token that ends a text."""
    text = prompt + (completion or "")
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)  # as a template has written it
    ids, marks = _tokenized(tokenizer, text, [range(len(prompt), len(text))], add_special_tokens=not has_start)
    if ids and ids[-1] == tokenizer.eos_token_id:
        ids, marks = ids[:-1], marks[:-1]
    return Sample(ids, marks) if completion is None else _with_end_of_text(Sample(ids, marks), tokenizer)


def _tokenized(tokenizer: Any, text: str, spans: Sequence[range], add_special_tokens: bool = False) -> Sample:
    """The text is tokenized whole, because a token may lie across the start of an answer."""
    found = tokenizer(text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False)
    marks = [
        any(span.start < end <= span.stop or (start in span and end > 0) for span in spans)
        for start, end in found["offset_mapping"]
    ]
    return Sample(found["input_ids"], marks)


def _with_end_of_text(sample: Sample, tokenizer: Any) -> Sample:
    end = tokenizer.eos_token_id
    return sample if end is None else Sample([*sample.ids, end], [*sample.is_answer, True])


class Answers:
    """The answers of one conversation under one template. It raises ValueError if the template loses a part of it."""

    def __init__(self, template: ChatTemplate, conversation: Conversation) -> None:
        self._template = template
        self._conversation = replace(
            conversation, messages=list(map(template.with_reasoning_apart, conversation.messages))
        )
        self._markers = Markers(self._conversation)

    def to_predict(self, has_answer: bool) -> Sample:
        """The last message is the only target, if that is an answer. Otherwise the sample awaits one."""
        count = len(self._conversation.messages)
        if has_answer:
            return self.to_train([count - 1])[0]
        return _tokenized(self._template.tokenizer, self._prompt(count, is_used=True).text, [])

    def to_train(self, places: Sequence[int]) -> list[Sample]:
        """One sample for the answers at these places, if the template allows that.

        Some templates rewrite the past: they forget the reasoning of earlier turns, or move the system message to the
        last one. An answer that has lost something so is trained on in another sample, which ends with it.
        """
        waiting, end, samples = list(places), len(self._conversation.messages), list[Sample]()
        while waiting:
            whole, spans, last = self._render(end), list[range](), waiting[-1]
            while waiting and (span := self._span(whole, waiting[-1], is_last=waiting[-1] == end - 1)):
                spans.append(span)
                waiting.pop()
            if spans:
                samples.append(self._sample(whole.text, spans, last if last == end - 1 else None))
            elif last == end - 1:
                samples.append(self._after_its_own_prompt(waiting.pop()))
            end = waiting[-1] + 1 if waiting else 0
        return [self._with_own_marks(samples[0], places)] if len(samples) == 1 else samples[::-1]

    def _render(self, end: int, awaits_answer: bool = False, is_used: bool = True) -> Rendering:
        """A text that `is_used` in a sample is compared with what the template writes without the markers."""
        rendering = self._markers.read(self._template.render(self._markers.marked, end, awaits_answer))
        if is_used and rendering.text != self._template.render(self._conversation, end, awaits_answer):
            raise ValueError(
                "the chat template treats its messages differently depending on their words, so the answers cannot "
                'be found with certainty. Give another "template", or remove the row'
            )
        return rendering

    def _prompt(self, place: int, is_used: bool = False) -> Rendering:
        """What the model would be given in order to write the message at this place."""
        prompt = self._render(place, True, is_used) if place else Rendering("", {})
        for number, origin in enumerate(self._markers.origins):
            if origin.place < place and place and not origin.may_be_forgotten and number not in prompt.positions:
                raise self._dropped(number)
        return prompt

    def _dropped(self, number: int) -> ValueError:
        place, field, _ = self._markers.origins[number]
        what = '"tools"'
        if place != TOOLS:
            what = f"{field} of message {place + 1} (role {self._conversation.messages[place]['role']})"
        return ValueError(
            f"the chat template leaves out the {what}, so the model would never see that. "
            'Give a "template" that writes it, or remove it from the file'
        )

    def _span(self, whole: Rendering, place: int, is_last: bool) -> range | None:
        """Where the answer is, if `whole` has all of it, after all that its prompt has."""
        prompt = self._prompt(place)
        if not all(number in whole.positions for number in self._markers.of_message(place)):
            return None
        span = self._written_after(prompt, whole, place, is_last)
        if span is None or any(whole.positions.get(number, span.stop) > span.start for number in prompt.positions):
            return None
        return span

    def _written_after(self, prompt: Rendering, whole: Rendering, place: int, is_last: bool) -> range | None:
        """From where the prompt stops to the end of the turn. None if another message is in between."""
        own = set(self._markers.of_message(place))
        positions = [whole.positions[number] for number in own]
        # The two texts may differ further up, so they are compared from the last words that the prompt has.
        anchor = max(prompt.positions, key=prompt.positions.__getitem__, default=None)
        if anchor is not None and anchor not in whole.positions:
            return None
        in_prompt, start = (0, 0) if anchor is None else (prompt.positions[anchor], whole.positions[anchor])
        first = min(positions, default=len(whole.text))
        start += self._template.shared_length(prompt.text[in_prompt:], whole.text[start:first]) if place else first
        stop = self._end_of_turn(whole.text, max(positions, default=start), place, is_last)
        if stop is None or first < start:
            return None
        others = (position for number, position in whole.positions.items() if number not in own)
        return None if any(start < position < stop for position in others) else range(start, stop)

    def _ends(self, place: int) -> tuple[str, str]:
        is_call = "tool_calls" in self._conversation.messages[place]
        return self._template.call_end if is_call else self._template.answer_end

    def _end_of_turn(self, text: str, after: int, place: int, is_last: bool) -> int | None:
        if is_last and not self._template.always_awaits_answer:
            return len(text)
        closing = self._ends(place)[1]
        if not closing or (found := text.find(closing, after)) < 0:
            return None
        stop = found + len(closing)
        while stop < len(text) and text[stop] == "\n" and self._template.ends_with_line_break:
            stop += 1
        return stop

    def _after_its_own_prompt(self, place: int) -> Sample:
        prompt, whole = self._prompt(place, is_used=True), self._render(place + 1)
        for number in self._markers.of_message(place):
            if number not in whole.positions:
                raise self._dropped(number)
        if (span := self._written_after(prompt, whole, place, is_last=True)) is None:
            raise ValueError(f'the chat template mixes message {place + 1} with others. Give another "template"')
        text = prompt.text + whole.text[span.start : span.stop]
        return self._sample(text, [range(len(prompt.text), len(text))], place)

    def _sample(self, text: str, spans: list[range], ends_with: int | None) -> Sample:
        """If the text `ends_with` the answer at some place, a token that stops generation is among its targets."""
        if ends_with is None:
            return _tokenized(self._template.tokenizer, text, spans)
        closing, (last, *earlier) = self._ends(ends_with)[0], spans
        in_own_words = self._conversation.messages[ends_with]["content"].count(closing)
        if text.count(closing, last.start) <= in_own_words and not text.endswith(closing):
            text += closing
            last = range(last.start, len(text))
        sample = _tokenized(self._template.tokenizer, text, [last, *earlier])
        is_closed = self._template.is_token(closing) or sample.ids[-1] == self._template.tokenizer.eos_token_id
        return sample if is_closed else _with_end_of_text(sample, self._template.tokenizer)

    def _with_own_marks(self, sample: Sample, places: Sequence[int]) -> Sample:
        """A template's `generation` blocks can keep a part of an answer from being trained on, but not its end."""
        roles = [message["role"] for message in self._conversation.messages]
        if not (self._template.marks_answers and len(places) == roles.count("assistant")):
            return sample
        own, stops = self._template.own_marks(self._conversation), self._template.stop_ids
        if len(own) != len(sample.ids) or not any(own):
            return sample
        found = zip(sample.ids, sample.is_answer, own, strict=True)
        return Sample(sample.ids, [is_answer and (is_own or token in stops) for token, is_answer, is_own in found])
