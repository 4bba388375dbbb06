"""The forms in which people store a conversation: OpenAI's, TRL's, Alpaca and ShareGPT. Each raises ValueError."""

import json
from typing import Any

from framework.errors import abridge, suggest
from framework.huggingface.markers import Conversation, Message

Row = dict[str, Any]
_FORMS = 'Give it "messages", "prompt" and "completion", "instruction" and "output", or "conversations"'
_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant"}
_OTHER_NAMES |= {"function": "tool", "observation": "tool", "function_response": "tool"}
_LISTS = ("messages", "conversations", "conversation")
_REASONING = ("reasoning_content", "reasoning", "thinking")


def plain_texts(row: Row) -> tuple[str, str | None] | None:
    """The prompt and the completion, if the row has nothing that needs a chat template."""
    prompt, completion = row.get("prompt"), row.get("completion")
    is_plain = isinstance(prompt, str) and isinstance(completion, str | None)
    return (str(prompt), completion) if is_plain and not any(map(row.get, (*_LISTS, "system", "tools"))) else None


def conversation_of(row: Row) -> tuple[Conversation, int]:
    """The conversation, and the place of the first message that may be trained on."""
    if key := next((key for key in _LISTS if key in row), None):
        if "completion" in row:
            raise ValueError(f'it has both "{key}" and "completion". Make the completion the last message')
        context, rest = [], messages_of(row[key])
    elif "prompt" in row:
        context = messages_of(row["prompt"], "user")
        rest = messages_of(row["completion"], "assistant") if "completion" in row else []
    elif "instruction" in row:
        context, rest = [], _of_alpaca(row)
    else:
        raise ValueError(f"it has the keys {abridge(map(repr, row), 6) or 'none'}. {_FORMS}")
    context = [*_system(row, (context or rest)[0]), *context]
    variables = _parsed(row.get("chat_template_kwargs") or {}, dict, '"chat_template_kwargs"')
    tools = _parsed(row.get("tools") or row.get("functions") or [], list, '"tools"')
    return Conversation(context + rest, [_function(tool, "tool") for tool in tools], variables), len(context)


def _system(row: Row, first: Message) -> list[Message]:
    """The system message that stands beside the others."""
    if not (given := row.get("system") or row.get("system_prompt")):
        return []
    system = _message({"role": "system", "content": given})
    if first["role"] not in ("system", "developer"):
        return [system]
    if first["content"] != system["content"]:
        raise ValueError('it has a "system", and another system message among its messages. Keep one of the two')
    return []


def _of_alpaca(row: Row) -> list[Message]:
    history = row.get("history", [])
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise ValueError('its "history" should be a list like [["Hi", "Hello"]]')
    parts = [_text(row.get(key, ""), f'"{key}"') for key in ("instruction", "context", "input")]
    texts = [*(text for pair in history for text in pair), "\n\n".join(filter(str.strip, parts))]
    texts += [row[key] for key in ("output", "response") if key in row][:1]
    return [_message({"role": "assistant" if n % 2 else "user", "content": text}) for n, text in enumerate(texts)]


def messages_of(given: Any, role_of_text: str | None = None) -> list[Message]:
    if isinstance(given, str) and role_of_text:
        return [{"role": role_of_text, "content": given}]
    if not (isinstance(given, list) and given and all(isinstance(m, dict) and {"role", "from"} & {*m} for m in given)):
        raise ValueError(f'{str(given)[:60]} should be a list like [{{"role": "user", "content": "Hi"}}]')
    return [_message({key: value for key, value in message.items() if value is not None}) for message in given]


def _message(given: Message) -> Message:
    message = dict(given)
    written = message.pop("role", None) or message.pop("from", None)
    role, content = str(written).strip().lower(), message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role == "function_call":  # ShareGPT has the call as the text of a message
        role, content, calls = "assistant", "", content
    if (role := _OTHER_NAMES.get(role, role)) not in _ROLES:
        raise ValueError(f"it has the role {written!r}. {suggest(written, _ROLES)}".rstrip(".?"))
    if calls:
        calls = _parsed(calls, list | dict, "a tool call")
        message["tool_calls"] = list(map(_call, calls if isinstance(calls, list) else [calls]))
    if reasoning := [text for key in _REASONING if (text := message.pop(key, None))]:
        message["reasoning_content"] = _text(reasoning[0], "the reasoning of a message")
    if role in ("tool", "ipython") and not (content is None or isinstance(content, str) or _is_text_parts(content)):
        content = json.dumps(content, ensure_ascii=False)
    if content is None and not calls:
        raise ValueError(f'a message with the role {role} has no "content". Fill it in, or remove the row')
    return {"role": role, "content": _text("" if content is None else content, 'the "content" of a message'), **message}


def _is_text_parts(content: Any) -> bool:
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)
        for part in content
    )


def _text(content: Any, what: str) -> str:
    if _is_text_parts(content):
        return "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise ValueError(f"{what} should be text, not {str(content)[:60]}. Put it in quotes")
    return content


def _call(given: Any) -> dict[str, Any]:
    """OpenAI's files have the arguments as JSON within a string, which most templates would quote once more."""
    call = _function(given, "tool call")
    arguments = call["function"].get("arguments", call["function"].get("parameters")) or {}
    what = f"the arguments of the call of {call['function']['name']}"
    return call | {"function": {"name": call["function"]["name"], "arguments": _parsed(arguments, dict, what)}}


def _function(given: Any, what: str) -> dict[str, Any]:
    """A tool or a call, with the `function` around it that some files leave out."""
    if isinstance(given, dict) and "function" not in given:
        inner = {key: value for key, value in given.items() if key not in ("id", "type")}
        given = {"type": "function", "function": inner} | ({"id": given["id"]} if "id" in given else {})
    function = given.get("function") if isinstance(given, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError(f'a {what} should be like {{"function": {{"name": "add", ...}}}}, not {str(given)[:60]}')
    return given if "type" in given else {"type": "function", **given}


def _parsed(value: Any, kind: Any, what: str) -> Any:
    """The value, which may be stored as JSON within a string."""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
    except ValueError:
        parsed = None
    if not isinstance(parsed, kind):
        expected = "a list" if kind is list else "an object"
        raise ValueError(f"{what} should be {expected} in JSON, not {str(value)[:60]}. Correct it")
    return parsed
