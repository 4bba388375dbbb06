import itertools
import json
import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from framework import UsageError
from framework.data.datasets.chat import Chat, _best_fit
from tests.support import huggingface
from tests.support.huggingface import CHATML, write_rows

TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Four?"},
    {"role": "assistant", "content": "Four"},
    {"role": "user", "content": "Und fünf?"},
    {"role": "assistant", "content": "Fünf 🙂"},
]
TURN = "{% for m in messages %}<|im_start|>{{ m.role }}\n"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


def answers(dataset, index=0):
    labels = dataset[index]["labels"].tolist()
    runs = (list(run) for is_target, run in itertools.groupby(labels, lambda label: label != -100) if is_target)
    return [dataset.tokenizer.decode(run) for run in runs]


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
    assert answers(dataset) == expected
    assert (
        dataset[0]["input_ids"].tolist() == dataset.tokenizer.apply_chat_template(TALK, return_dict=True)["input_ids"]
    )


def test_each_form_of_a_row(tmp_path):
    muted = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    in_parts = [TALK[1], {"role": "assistant", "content": [{"type": "text", "text": "Four"}], "tool_calls": None}]
    rows = [{"prompt": "Four?", "completion": "Four"}, {"messages": in_parts}]
    dataset = chat(tmp_path, *rows, {"prompt": TALK[:4], "completion": TALK[4:]}, {"messages": muted})
    assert [answers(dataset, n) for n in range(4)] == [["Four<|im_end|>\n"]] * 2 + [["Fünf 🙂<|im_end|>\n"]] * 2
    plain = chat(tmp_path, {"prompt": "2 + 2 =", "completion": " 4"}, template=False)
    assert plain.tokenizer.decode(plain[0]["input_ids"]) == "2 + 2 = 4<|im_end|>" and answers(plain) == [" 4<|im_end|>"]


def test_a_file_as_an_editor_saves_it_and_a_template_that_writes_the_date(tmp_path):
    rows = [json.dumps({"prompt": "a\u2028b", "completion": c}, ensure_ascii=False) for c in "xy"]
    (tmp_path / "t.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(rows) + "\r\n ").encode())
    dataset = Chat(tmp_path / "t.jsonl", huggingface.tokenizer("{{ strftime_now('%Y') }}" + CHATML))
    assert [dataset.file_of(n) for n in range(len(dataset))] == ["t.jsonl:1", "t.jsonl:3"]
    assert dataset.tokenizer.decode(dataset[1]["input_ids"]).startswith("2025<|im_start|>user\na\u2028b")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": []}, "Line 2 .* has the keys 'conversations'. Give it"),
        ({"messages": [{"role": "Assistant", "content": "a"}]}, "Did you mean 'assistant'"),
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
    assert answers(chat(tmp_path, {"prompt": "a", "completion": "new"})) == ["new<|im_end|>\n"]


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
        assert answers(Chat(file, huggingface.tokenizer())) == [f"{answer}<|im_end|>\n"]
