import json
import os
import textwrap

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework import UsageError
from framework.data.datasets.chat import Chat, _best_fit
from framework.data.datasets.origins import trained_text
from tests.support import files, huggingface
from tests.support.huggingface import CHATML, byte_tokenizer, call_of, says, trained_parts, write_rows

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Four?"},
    {"role": "assistant", "content": "Four"},
    {"role": "user", "content": "Und fünf?"},
    {"role": "assistant", "content": "Fünf 🙂"},
]
TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def chat(tmp_path, *rows, jinja=CHATML, **options):
    return Chat(write_rows(tmp_path / "talk.jsonl", rows), huggingface.tokenizer(jinja), **options)


@pytest.mark.parametrize(
    ("jinja", "expected"),
    [
        (CHATML, ["Four<|im_end|>\n", "Fünf 🙂<|im_end|>\n"]),
        (  # it says itself what an answer is
            TURN + "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
            "{% else %}{{ m.content }}<|im_end|>{% endif %}\n{% endfor %}" + PROMPT,
            ["Four<|im_end|>", "Fünf 🙂<|im_end|>"],
        ),
        (  # only the last answer has a place for reasoning
            TURN + "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}{{ m.content }}<|im_end|>\n"
            "{% endfor %}" + PROMPT,
            ["Four<|im_end|>\n", "<think></think>Fünf 🙂<|im_end|>\n"],
        ),
        (CHATML + "{% if not add_generation_prompt %}END{% endif %}", ["Four<|im_end|>\n", "Fünf 🙂<|im_end|>\nEND"]),
    ],
)
def test_only_the_answers_are_targets(tmp_path, jinja, expected):
    dataset = chat(tmp_path, {"messages": TALK}, jinja=jinja)
    assert trained_parts(dataset) == expected
    assert (
        dataset[0]["input_ids"].tolist() == dataset.tokenizer.apply_chat_template(TALK, return_dict=True)["input_ids"]
    )


def test_each_form_of_a_row(tmp_path):
    muted = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    in_parts = [TALK[1], {"role": "assistant", "content": [{"type": "text", "text": "Four"}], "tool_calls": None}]
    rows = [{"prompt": "Four?", "completion": "Four"}, {"messages": in_parts}]
    dataset = chat(tmp_path, *rows, {"prompt": TALK[:4], "completion": TALK[4:]}, {"messages": muted})
    assert [trained_parts(dataset, n) for n in range(4)] == [["Four<|im_end|>\n"]] * 2 + [["Fünf 🙂<|im_end|>\n"]] * 2
    plain = chat(tmp_path, {"prompt": "2 + 2 =", "completion": " 4"}, template=False)
    assert plain.tokenizer.decode(plain[0]["input_ids"]) == "2 + 2 = 4<|im_end|>" and trained_parts(plain) == [
        " 4<|im_end|>"
    ]


WITH_TOOLS = (
    "{{ tools | tojson if tools }}{% for m in messages if m.role != 'developer' %}<{{ m.role }}>{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
ADD = {"name": "add", "parameters": {}}
ADDING = [says("assistant", None, tool_calls=[call_of("add", {"a": "2"})]), says("tool", '{"sum": 4}'), TALK[2]]
WRITTEN = "<system>Be brief.<|im_end|><user>Four?<|im_end|><assistant>Four<|im_end|>"
CALLED = (
    '[{"type": "function", "function": {"name": "add", "parameters": {}}}]<user>Four?<|im_end|>'
    '<assistant><call>add{"a": "2"}<|im_end|><tool>{"sum": 4}<|im_end|><assistant>Four<|im_end|>'
)


def share_gpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"system": "Be brief.", "messages": TALK[1:3]}, WRITTEN),
        ({"system": "Be brief.", "messages": TALK[:3]}, WRITTEN),
        ({"system": "Be brief.", "prompt": "Four?", "completion": "Four"}, WRITTEN),
        ({"messages": [says("developer", "Be brief."), says("User ", "Four?"), TALK[2]]}, WRITTEN),
        ({"conversations": share_gpt(("system", "Be brief."), ("human", "Four?"), ("gpt", "Four"))}, WRITTEN),
        ({"system": "Be brief.", "instruction": "Four?", "input": "", "output": "Four", "text": "unused"}, WRITTEN),
        (
            {"history": [["a", "b"]], "instruction": "Add.", "input": "2, 2", "output": "4"},
            "<user>a<|im_end|><assistant>b<|im_end|><user>Add.\n\n2, 2<|im_end|><assistant>4<|im_end|>",
        ),
        ({"tools": [{"type": "function", "function": ADD}], "messages": [TALK[1], *ADDING]}, CALLED),
        (
            {
                "functions": [ADD],
                "messages": [
                    TALK[1],
                    says("assistant", None, function_call={"name": "add", "arguments": '{"a": "2"}'}),
                    says("function", {"sum": 4}, name="add"),
                    TALK[2],
                ],
            },
            CALLED,
        ),
        (
            {
                "tools": json.dumps([ADD]),
                "conversations": share_gpt(
                    ("human", "Four?"),
                    ("function_call", '{"name": "add", "arguments": {"a": "2"}}'),
                    ("observation", '{"sum": 4}'),
                    ("gpt", "Four"),
                ),
            },
            CALLED,
        ),
    ],
)
def test_the_forms_of_other_tools(tmp_path, row, expected):
    dataset = chat(tmp_path, row, jinja=WITH_TOOLS)
    assert dataset.tokenizer.decode(dataset[0]["input_ids"]) == expected


def marked(tmp_path, jinja, *messages, tags=("<|im_end|>",), **options):
    dataset = Chat(write_rows(tmp_path / "t.jsonl", [{"messages": messages}]), byte_tokenizer(jinja, tags), **options)
    return [textwrap.dedent(trained_text(dataset, n).partition("\n")[2]) for n in range(len(dataset))]


def test_a_system_message_that_the_template_moves_to_the_last_question_comes_before_each_answer(tmp_path):
    jinja = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[Q]{{ messages[0].content if loop.last }}"
        "{{ m.content }}[A]{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    )
    last = "[Q]Four?[A]Four<|im_end|>[Q]Be brief.Und fünf?[A]"
    assert marked(tmp_path, jinja, *TALK) == ["[Q]Be brief.Four?[A]«Four<|im_end|>»", f"{last}«Fünf 🙂<|im_end|>»"]
    assert marked(tmp_path, jinja, *TALK, to_predict=True) == [f"{last}«Fünf 🙂<|im_end|>»"]
    assert marked(tmp_path, jinja, *TALK[:4], to_predict=True) == [last]


def test_reasoning_that_the_template_forgets_is_trained_on_in_a_sample_of_its_own(tmp_path):
    jinja = (
        "{% for m in messages %}[{{ m.role }}]{% if 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "{{ m.reasoning_content }}{% endif %}{{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }}"
        "<|im_end|>{% endfor %}{{ '[assistant]' if add_generation_prompt }}"
    )
    call = says("assistant", "", reasoning_content="Ask. ", tool_calls=[call_of("count", {})])
    legs = [says("user", "Legs?"), call, says("tool", "eight"), says("assistant", "eight")]
    assert marked(tmp_path, jinja, *legs, says("user", "Thanks"), says("assistant", "Welcome")) == [
        "[user]Legs?<|im_end|>[assistant]«Ask. count<|im_end|>»[tool]eight<|im_end|>[assistant]«eight<|im_end|>»",
        "[user]Legs?<|im_end|>[assistant]count<|im_end|>[tool]eight<|im_end|>[assistant]eight<|im_end|>"
        "[user]Thanks<|im_end|>[assistant]«Welcome<|im_end|>»",
    ]


def test_a_stop_token_is_a_target_even_if_the_template_closes_no_turn(tmp_path):
    talk, by_role = [says("user", "a"), says("assistant", "b")] * 2, ("<user>", "<assistant>")
    jinja = (
        "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    assert marked(tmp_path, jinja, *talk, tags=by_role) == ["<user>a<assistant>«b<user>»a<assistant>«b<user>»"]
    assert marked(tmp_path, jinja, talk[0], says("assistant", "<user>b"), tags=by_role)[0].endswith("«<user>b<user>»")
    jinja = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}{{ 'a:' if add_generation_prompt }}"
    assert marked(tmp_path, jinja, *talk) == ["u:a a:«b <eos>»", "u:a a:b u:a a:«b <eos>»"]


TEXTS = st.lists(st.sampled_from(["a", " ", "\n", "<|im_end|>", "assistant", "zqxj0z", "<b>", "/x", '"']), max_size=5)


@given(st.lists(TEXTS.map(lambda parts: "".join(parts) + "."), min_size=4, max_size=4))
def test_no_text_moves_the_targets(tmp_path_factory, texts):
    talk = [says(role, text) for role, text in zip(["user", "assistant"] * 2, texts, strict=True)]
    dataset = Chat(write_rows(tmp_path_factory.mktemp("t") / "t.jsonl", [{"messages": talk}]), byte_tokenizer())
    assert trained_parts(dataset) == [f"{text}<|im_end|>\n" for text in texts[1::2]]


def test_an_array_is_read_like_lines_and_a_fault_in_it_gets_its_line(tmp_path):
    rows = [{"instruction": "a", "output": "b"}, {"instruction": "c", "output": "d"}]
    (file := tmp_path / "alpaca.json").write_text(json.dumps(rows, indent=2))
    dataset = Chat(file, huggingface.tokenizer())
    assert [(dataset.file_of(n), *trained_parts(dataset, n)) for n in range(2)] == [
        ("alpaca.json:2", "b<|im_end|>\n"),
        ("alpaca.json:6", "d<|im_end|>\n"),
    ]
    file.write_text(json.dumps(rows, indent=2).replace('"d"', "d"))
    with pytest.raises(UsageError, match=r"Line 6 .* on line 8"):
        Chat(file, huggingface.tokenizer())


def test_check_shows_samples_and_a_run_logs_the_first(project):
    rows = [
        {"prompt": f"Question {n}\x1b[2J", "completion": "long " * 200 * (n == 4) + f"Answer {n}"} for n in range(5)
    ]
    data = {"train": {"name": "chat", "path": write_rows(project.root / "rows.jsonl", rows)}}
    model = {"name": "huggingface", "model": huggingface.saved_model(project.root)}
    configs = {"model": model, "data": data, "train": {"batch_size": 1, "iters": 1}}
    project.write_config(f"trainer_configs = {configs!r}", task="language_model")
    status, out, _ = project.command("check", "--config_file", project.config, "--workers=0")
    assert status == 0 and "train: Line 3 of rows.jsonl, with what is trained on between « and »" in out
    assert "Question 2\\x1b[2J<|im_end|>" in out and "«Answer 2<|im_end|>" in out and "more characters] " in out
    assert project.call()[0] == 0 and "«Answer 0<|im_end|>" in files.log(project.folder)


def test_a_file_as_an_editor_saves_it_and_a_template_that_writes_the_date(tmp_path):
    rows = [json.dumps({"prompt": "a\u2028b", "completion": c}, ensure_ascii=False) for c in "xy"]
    (tmp_path / "t.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(rows) + "\r\n ").encode())
    dataset = Chat(tmp_path / "t.jsonl", huggingface.tokenizer("{{ strftime_now('%Y') }}" + CHATML))
    assert [dataset.file_of(n) for n in range(len(dataset))] == ["t.jsonl:1", "t.jsonl:3"]
    assert dataset.tokenizer.decode(dataset[1]["input_ids"]).startswith("2025<|im_start|>user\na\u2028b")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"dialogue": []}, "Line 2 .* has the keys 'dialogue'. Give it"),
        ({"messages": [says("asistant", "a")]}, "Did you mean 'assistant'"),
        ({"system": "Be long.", "messages": TALK}, "another system message"),
        ({"messages": [TALK[1], says("assistant", "", tool_calls=[call_of("add", "{1: 2")])]}, "call of add should be"),
        ({"messages": [TALK[1], says("assistant", "Hm", tool_calls=[call_of("add", {})])]}, "leaves out the tool call"),
        ({"messages": [TALK[1], says("assistant", "4", thinking="Easy.")]}, "leaves out the reasoning of message 2"),
        ({"messages": [says("user", "Hi", name="Ann"), TALK[2]]}, 'leaves out the "name" of message 1'),
        ({"messages": TALK, "tools": [{"name": "add"}]}, 'leaves out the "tools"'),
        ({"messages": [says("user", [{"type": "image", "text": "a.png"}]), TALK[2]]}, "should be text"),
        ({"messages": TALK[:2]}, "no answer to train on"),
        ({"prompt": "a", "completion": 4}, "4 should be a list"),
        ({"prompt": "a " * 200, "completion": "b"}, "1 of 2 conversations are over max_length.* line 2"),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    with pytest.raises(UsageError, match=message):
        chat(tmp_path, {"messages": TALK}, row, max_length=128)


def test_long_conversations_are_cut_or_dropped_and_a_changed_file_is_read_anew(tmp_path):
    rows = [{"prompt": p, "completion": c} for p, c in (("a", "b"), ("a", "b " * 99), ("a " * 99, "b"))]
    assert chat(tmp_path, *rows, max_length=64, too_long="cut").lengths[1:].tolist() == [64]  # one has no answer left
    assert len(chat(tmp_path, *rows, max_length=64, too_long="drop")) == 1
    assert trained_parts(chat(tmp_path, {"prompt": "a", "completion": "new"})) == ["new<|im_end|>\n"]


@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packs_hold_each_conversation_once_and_no_two_are_half_empty(lengths):
    packs = _best_fit(np.array(lengths), 20)
    sizes = sorted(sum(lengths[n] for n in pack) for pack in packs)
    assert sorted(n for pack in packs for n in pack) == list(range(len(lengths)))
    assert sizes[-1] <= 20 and (len(sizes) == 1 or sizes[0] + sizes[1] > 20)


def test_stored_runs_keep_their_packs():
    assert _best_fit(np.array([3, 9, 5, 5, 2, 7, 1, 4]), 10) == [[1, 6], [5, 0], [2, 3], [7, 4]]


def test_a_file_that_is_edited_and_keeps_its_size_and_time_is_tokenized_anew(tmp_path):
    for answer in ("Four", "Five"):
        write_rows(file := tmp_path / "talks.jsonl", [{"prompt": "Well?", "completion": answer}])
        os.utime(file, (1, 1))
        assert trained_parts(Chat(file, huggingface.tokenizer())) == [f"{answer}<|im_end|>\n"]
