"""Following each part of a conversation through a chat template.

Searching the rendered text for a message can find the same words in another one. So every text is wrapped in markers
that occur nowhere else. Where the markers come out tells where the text went, and one that is missing was dropped.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Message = dict[str, Any]
TOOLS = -1  # stands for the place of a message: the tools come before all of them
TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
# Templates look for tags like </think> and switches like /no_think within a text, so no marker may hide one.
_TAG_OR_SWITCH = re.compile(rf"({TAG}|(?<!\S)/\w+(?!\S))")


@dataclass(frozen=True)
class Conversation:
    """Messages in the form that transformers uses, with the arguments of tool calls as dicts."""

    messages: list[Message]
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template, like enable_thinking


class Origin(NamedTuple):
    """What a marker is a part of."""

    place: int
    field: str
    may_be_forgotten: bool  # templates leave out the reasoning of earlier turns on purpose


class Rendering(NamedTuple):
    """What a template wrote, without the markers, and where each marker first stood."""

    text: str
    positions: dict[int, int]


class Markers:
    """A marked copy of a conversation. A marker's number is its index in `origins`."""

    def __init__(self, conversation: Conversation) -> None:
        # Letters and digits are the characters that no template trims or escapes.
        self._word, everything = "zqxj", repr(conversation)
        while self._word in everything:
            self._word += "v"
        self.origins: list[Origin] = []
        tools = [self._named(tool, Origin(TOOLS, "tools", False)) for tool in conversation.tools]
        messages = [self._message(message, place) for place, message in enumerate(conversation.messages)]
        self.marked = Conversation(messages, tools, conversation.variables)

    def read(self, marked_text: str) -> Rendering:
        first, *rest = re.split(rf"{self._word}(\d+)z", marked_text)
        positions, length = dict[int, int](), len(first)
        for number, text in zip(rest[::2], rest[1::2], strict=True):
            positions.setdefault(int(number), length)
            length += len(text)
        return Rendering(first + "".join(rest[1::2]), positions)

    def of_message(self, place: int) -> list[int]:
        return [number for number, origin in enumerate(self.origins) if origin.place == place]

    def _message(self, message: Message, place: int) -> Message:
        marked, is_answer = dict(message), message["role"] == "assistant"
        if "reasoning_content" in message:
            marked["reasoning_content"] = self._text(message["reasoning_content"], Origin(place, "reasoning", True))
        # Some templates take the text beside a tool call for reasoning.
        of_content = Origin(place, "content", "tool_calls" in message)
        thought, tag, rest = message["content"].rpartition("</think>") if is_answer else ("", "", message["content"])
        marked["content"] = self._text(thought, Origin(place, "reasoning", True)) + tag + self._text(rest, of_content)
        if isinstance(message.get("name"), str) and message["role"] not in ("tool", "ipython"):
            marked["name"] = self._text(message["name"], Origin(place, '"name"', False))
        if "tool_calls" in message:
            of_call = Origin(place, "tool call", False)
            marked["tool_calls"] = calls = [self._named(call, of_call) for call in message["tool_calls"]]
            for call in calls:
                call["function"]["arguments"] = self._values(call["function"]["arguments"], of_call)
        return marked

    def _named(self, tool: dict[str, Any], origin: Origin) -> dict[str, Any]:
        """A tool, or a call of one."""
        return tool | {"function": tool["function"] | {"name": self._text(tool["function"]["name"], origin)}}

    def _values(self, value: Any, origin: Origin) -> Any:
        if isinstance(value, dict):
            return {key: self._values(item, origin) for key, item in value.items()}
        if isinstance(value, list):
            return [self._values(item, origin) for item in value]
        return self._text(value, origin) if isinstance(value, str) else value

    def _text(self, text: str, origin: Origin) -> str:
        """The markers go inside the white space at either end, which templates trim."""
        pieces = _TAG_OR_SWITCH.split(text)
        for index in range(0, len(pieces), 2):
            if words := pieces[index].strip():
                pieces[index] = pieces[index].replace(words, self._marker(origin) + words + self._marker(origin), 1)
        return "".join(pieces)

    def _marker(self, origin: Origin) -> str:
        self.origins.append(origin)
        return f"{self._word}{len(self.origins) - 1}z"
