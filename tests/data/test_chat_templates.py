"""The chat dataset on every model's template that trl ships. Most have a twin in which trl has marked the answers."""

import functools
import importlib.util
import json
import re
from pathlib import Path

import pytest

from framework import UsageError
from framework.data.datasets.chat import Chat
from framework.huggingface.chat_template import ChatTemplate
from tests.support.huggingface import byte_tokenizer, call_of, says, trained_parts, write_rows

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "forecast",
            "description": "Tells the weather.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}},
        },
    }
]
# Each answer's words also occur earlier, where a search for them would stop. Capitals are the words to follow.
ROWS = {
    "turns": {
        "messages": [
            says("user", "ASKED FISH or MAMMAL"),
            says("assistant", "MAMMAL"),
            says("user", "AGAIN MAMMAL or FISH"),
            says("assistant", "FISH"),
        ]
    },
    "system": {"messages": [says("system", "BRIEF"), says("user", "ASKED YES or NO"), says("assistant", "YES")]},
    "tools": {
        "tools": TOOLS,
        "messages": [
            says("user", "ASKED OSLO"),
            says("assistant", None, tool_calls=[call_of("forecast", '{"city": "OSLO"}')]),
            says("tool", "RESULT RAINY", name="forecast", tool_call_id="call00001"),
            says("assistant", "RAINY"),
        ],
    },
    "reasoning": {
        "messages": [
            says("user", "ASKED ONE"),
            says("assistant", "<think>\nPONDER\n</think>\n\nONE"),
            says("user", "AGAIN TWO"),
            says("assistant", "<think>\nWONDER\n</think>\n\nTWO"),
        ]
    },
}
TRAINED_WORDS = {
    "turns": [["MAMMAL"], ["FISH"]],
    "system": [["YES"]],
    "tools": [["OSLO"], ["RAINY"]],
    "reasoning": [["PONDER", "ONE"], ["WONDER", "TWO"]],
}


@pytest.fixture(scope="module")
def templates():
    if (found := importlib.util.find_spec("trl")) is None:
        pytest.skip("trl is not installed")
    files = sorted(Path(found.origin).with_name("chat_templates").glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files}


@functools.cache
def tokenizer_for(jinja):
    """As in a model's own, each tag of the template is a token."""
    return byte_tokenizer(jinja, re.findall(r"""<[^<>\s{}'"]+>|\[/?[A-Z_]+\]""", jinja))


@pytest.fixture(scope="module")
def outcomes(templates, tmp_path_factory):
    """By template and row: the dataset, or the error that refused it."""
    folder, found = tmp_path_factory.mktemp("rows"), {}
    for kind, row in ROWS.items():
        file = write_rows(folder / f"{kind}.jsonl", [row])
        for name in (name for name in templates if not name.endswith("_training")):
            try:
                found[name, kind] = Chat(file, tokenizer_for(templates[name]), max_length=10_000)
            except UsageError as error:
                found[name, kind] = error
    return found


def accepted(outcomes):
    return {key: dataset for key, dataset in outcomes.items() if isinstance(dataset, Chat)}


def words_of(text, kind):
    known = set(re.findall(r"\b[A-Z]{2,}\b", json.dumps(ROWS[kind]).replace("\\n", " ")))
    return [word for word in re.findall("[A-Z]+", re.sub(r"<[^<>\s]+>|\[/?[A-Z_]+\]", " ", text)) if word in known]


def test_three_quarters_are_accepted(outcomes):
    usual = [key for key in outcomes if key[1] != "reasoning"]
    assert len(usual) >= 354 and len(accepted(outcomes).keys() & usual) >= 0.75 * len(usual)
    assert isinstance(outcomes["qwen3", "tools"], Chat)


def test_each_answer_is_trained_on_once_and_nothing_is_lost(outcomes):
    for (name, kind), dataset in accepted(outcomes).items():
        parts = [part for index in range(len(dataset)) for part in trained_parts(dataset, index)]
        assert [words_of(part, kind) for part in parts] == TRAINED_WORDS[kind], name
        assert not any('\\"' in part or part.count("</think>") > 1 for part in parts), name
        last = dataset.tokenizer.decode(dataset[-1]["input_ids"])
        context = [m["content"] for m in ROWS[kind]["messages"] if m["role"] != "assistant"]
        assert all(text in last for text in context + ["Tells the weather."] * (kind == "tools")), name


def test_every_sample_ends_its_targets_with_a_token_that_stops_generation(outcomes):
    for (name, _), dataset in accepted(outcomes).items():
        stops = set(ChatTemplate(dataset.tokenizer).stop_ids)
        for index in range(len(dataset)):
            *_, last = (dataset.tokenizer(part)["input_ids"] for part in trained_parts(dataset, index))
            first_stop = next(place for place, token in enumerate(last) if token in stops)
            assert dataset.tokenizer.decode(last[first_stop + 1 :], skip_special_tokens=True).strip() == "", name


def as_transformers_renders(tokenizer, row, **options):
    """In each form that some template wants: the arguments as a dict or as JSON, the content as text or as parts."""
    for parse in (json.loads, str):
        for wrap in (str, lambda text: [{"type": "text", "text": text}]):
            messages = json.loads(json.dumps(row["messages"]))
            for message in messages:
                message["content"] = wrap(message["content"] or "")
                for call in message.get("tool_calls", ()):
                    call["function"]["arguments"] = parse(call["function"]["arguments"])
            try:
                yield tokenizer.apply_chat_template(messages, tools=row.get("tools"), **options)
            except Exception:
                continue


def test_a_row_is_refused_only_if_the_template_fails_on_it_or_loses_a_part(outcomes, templates):
    refused = {key: error for key, error in outcomes.items() if isinstance(error, UsageError)}
    assert refused
    for (name, kind), error in refused.items():
        assert re.search("template (refuses it|leaves out the)", str(error)), name
        needed = words_of(json.dumps(ROWS[kind]).replace("\\n", " "), kind)
        for text in as_transformers_renders(tokenizer_for(templates[name]), ROWS[kind], tokenize=False):
            lacks_tools = kind == "tools" and "Tells the weather." not in text
            assert lacks_tools or len(words_of(text, kind)) < len(needed), name


# These twins do not only mark the answers, but change them. We train on what the model's own template writes.
REWRITTEN_BY_TWIN = {"olmo3_instruct": ("<eos>", "<|im_end|>"), "diffusion_gemma": ("<|turn>model", "")}


def comparable(part):
    """A twin may write or mark an empty block of reasoning otherwise, and the white space around an answer."""
    return re.sub(r"</?think>|\s", "", part)


def test_the_targets_are_those_that_the_twin_marks(outcomes, templates):
    compared = 0
    for (name, kind), dataset in accepted(outcomes).items():
        if kind == "reasoning" or f"{name}_training" not in templates:
            continue
        twin = tokenizer_for(templates[f"{name}_training"])
        options = {"return_dict": True, "return_assistant_tokens_mask": True}
        marked = (
            twin.decode([token for token, is_on in zip(t["input_ids"], t["assistant_masks"], strict=True) if is_on])
            for t in as_transformers_renders(twin, ROWS[kind], **options)
        )
        theirs = next(text for text in marked if TRAINED_WORDS[kind][0][0] in text)
        ours = "".join(part for index in range(len(dataset)) for part in trained_parts(dataset, index))
        for start, (own, of_twin) in REWRITTEN_BY_TWIN.items():
            ours = ours.replace(own, of_twin) if name.startswith(start) else ours
        assert comparable(ours) == comparable(theirs), (name, kind)
        compared += 1
    assert compared > 250
