"""The datasets `preferences` and `prompts`."""

import json

import pytest

from framework import UsageError
from framework.data.datasets.origins import trained_text
from framework.data.datasets.preferences import Preferences
from framework.data.datasets.prompts import Prompts
from tests.data.test_chat_templates import templates, tokenizer_for  # noqa: F401
from tests.support import huggingface
from tests.support.huggingface import byte_tokenizer, call_of, says, write_rows

ASKED, YES, NO = says("user", "Well?"), says("assistant", "Yes"), says("assistant", "No")
PROMPT = "<|im_start|>user\nWell?<|im_end|>\n<|im_start|>assistant\n"


def pairs(folder, rows, tokenizer=None, **options):
    return Preferences(write_rows(folder / "rows.jsonl", rows), tokenizer or byte_tokenizer(), **options)


def prompts(folder, rows, tokenizer=None, **options):
    return Prompts(write_rows(folder / "rows.jsonl", rows), tokenizer or byte_tokenizer(), **options)


def sides(dataset, index=0):
    """For each answer: what comes before its first target, and its targets."""
    found = []
    for side in dataset[index].values():
        is_target = side["labels"] != -100
        before = side["input_ids"][: is_target.int().argmax()]
        found.append((dataset.tokenizer.decode(before), dataset.tokenizer.decode(side["labels"][is_target])))
    return found


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Well?", "chosen": "Yes", "rejected": "No"},
        {"prompt": [ASKED], "chosen": [YES], "rejected": [NO]},
        {"prompt": [ASKED], "chosen": "Yes", "rejected": "No", "system": None},
        {"chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": [ASKED], "chosen": [ASKED, YES], "rejected": [ASKED, NO]},
        {"prompt": "Well?", "chosen": [ASKED, YES], "rejected": [ASKED, NO], "messages": [ASKED, YES], "score": 3},
        {"prompt": "Well?", "chosen": [YES], "rejected": [NO], "completion": "Other"},
        {"instruction": "Well?", "input": "", "output": "Other", "chosen": "Yes", "rejected": "No"},
        {
            "conversations": [{"from": "human", "value": "Well?"}],
            "chosen": {"from": "gpt", "value": "Yes"},
            "rejected": {"from": "gpt", "value": "No"},
        },
    ],
)
def test_every_form_gives_the_same_pair(tmp_path, row):
    assert sides(pairs(tmp_path, [row])) == [(PROMPT, "Yes<|im_end|>\n"), (PROMPT, "No<|im_end|>\n")]


def test_only_the_answers_after_the_shared_turns_count(tmp_path):
    earlier = [says("system", "Brief."), ASKED, says("assistant", "Maybe"), says("user", "Sure?")]
    longer = [says("assistant", "Wait"), says("user", "Go on"), NO]
    (prompt, chosen), (_, rejected) = sides(
        pairs(tmp_path, [{"chosen": [*earlier, YES], "rejected": earlier + longer}])
    )
    assert "Maybe" in prompt and chosen == "Yes<|im_end|>\n" and rejected == "Wait<|im_end|>\nNo<|im_end|>\n"


def test_a_prompt_with_the_turns_before_the_conversations_is_kept(tmp_path):
    row = {
        "prompt": [says("user", "First"), says("assistant", "Maybe")],
        "chosen": [ASKED, YES],
        "rejected": [ASKED, NO],
    }
    (prompt, _), _ = sides(pairs(tmp_path, [row]))
    assert "First" in prompt and "Maybe" in prompt and prompt.endswith(PROMPT)


def test_a_text_that_has_the_start_token_gets_no_second(tmp_path):
    from tokenizers.processors import TemplateProcessing

    tokenizer = byte_tokenizer(None)
    start = [("<bos>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<bos> $A", special_tokens=start)
    dataset = prompts(tmp_path, [{"prompt": "Well?"}, {"prompt": "<bos>Well?"}], tokenizer)
    assert [tokenizer.decode(row["prompt_ids"]) for row in dataset] == ["<bos>Well?"] * 2


def test_two_equal_answers_are_a_pair(tmp_path):
    one, other = sides(pairs(tmp_path, [{"chosen": [ASKED, YES], "rejected": [ASKED, YES]}]))
    assert one == other == (PROMPT, "Yes<|im_end|>\n")


def test_whole_texts_get_no_template(tmp_path):
    dataset = pairs(tmp_path, [{"chosen": "The sky is blue.", "rejected": "The sky is green."}])
    assert sides(dataset) == [("The sky is", " blue.<eos>"), ("The sky is", " green.<eos>")]


def test_both_answers_are_scored_from_the_token_that_one_merges_with(tmp_path):
    tokenizer = huggingface.tokenizer(None)
    assert len(tokenizer("19")["input_ids"]) == 1 and len(tokenizer("1q")["input_ids"]) == 2
    dataset = pairs(tmp_path, [{"prompt": "on-1", "chosen": "9", "rejected": "q"}], tokenizer)
    assert sides(dataset) == [("on-", "19<|im_end|>"), ("on-", "1q<|im_end|>")]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Well?", "completion": "Yes"}, 'Give it "chosen" and "rejected"'),
        ({"prompt": "Well?", "chosen": "Yes", "rejected": None}, 'Give it "chosen" and "rejected"'),
        ({"prompt": "Well?", "chosen": 1, "rejected": 0}, "should be texts"),
        ({"question": "Well?", "chosen": "Yes", "rejected": "No"}, 'Name the question "prompt"'),
        ({"chosen": [YES], "rejected": [NO]}, 'no "prompt"'),
        ({"chosen": [ASKED, YES], "rejected": [says("user", "Other"), NO]}, "different questions"),
        ({"prompt": [ASKED, YES], "chosen": [YES], "rejected": [NO]}, "ends with an answer already"),
        ({"prompt": PROMPT, "chosen": "Yes", "rejected": "No"}, "would be applied twice"),
        ({"prompt": "Well?", "chosen": "Yes<|im_end|>\n", "rejected": "No"}, "would be applied twice"),
        ({"prompt": None, "chosen": "It is so", "rejected": "It is not"}, '"prompt" is empty'),
        ({"question": "Well?", "chosen": "It is so", "rejected": "It is not"}, '"question" would be left out'),
        ({"prompt": "Other", "chosen": [ASKED, YES], "rejected": [ASKED, NO]}, "Keep one of the two"),
        ({"chosen": str([ASKED, YES]), "rejected": str([ASKED, NO])}, "list of messages inside a text"),
        ({"prompt": "Well?", "chosen": json.dumps([YES]), "rejected": "No"}, "list of messages inside a text"),
        ({"prompt": "Well?", "chosen": "Yes", "rejected": "No", "images": ["a.png"]}, "only its texts"),
        ({"prompt": "Well?", "chosen": [], "rejected": [NO]}, "should be a list like"),
    ],
)
def test_a_bad_pair_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(UsageError, match=f"Line 2 of .*{cause}"):
        pairs(tmp_path, [{"prompt": "Well?", "chosen": "Yes", "rejected": "No"}, row])


def test_pairs_that_are_too_long(tmp_path):
    texts = [("a", "b", "c"), ("a", "bbbbbbbb", "c"), ("aaaaaaaa", "b", "c"), ("a", "bbbbbbb1", "bbbbbbb2")]
    rows = [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in texts]
    options = {"template": False, "max_length": 5}
    with pytest.raises(UsageError, match=r"3 of 4 pairs .* line 2 of .* with 10, and the longest has 10"):
        pairs(tmp_path, rows, **options)
    assert len(pairs(tmp_path, rows, too_long="drop", **options)) == 1
    assert len(pairs(tmp_path, rows, to_predict=True, **options)) == 4
    cut = pairs(tmp_path, rows, too_long="cut", **options)  # the last two would have nothing left to compare
    assert sides(cut, 1) == [("a", "bbbb"), ("a", "c<eos>")] and cut.lengths.tolist() == [6, 10]
    assert cut.file_of(1) == "rows.jsonl:2" and "«bbbb»" in trained_text(cut, 1)


def test_a_prompt_keeps_its_columns_as_they_are_stored(tmp_path):
    rows = [{"prompt": "Well?", "answer": {"a": [1, 2.5]}}, {"prompt": [ASKED], "completion": "Yes", "messages": 3}]
    dataset = prompts(tmp_path, rows)
    dataset[0]["answer"]["a"].clear()
    for index, row in enumerate(rows):
        sample = dataset[index]
        assert dataset.tokenizer.decode(sample.pop("prompt_ids")) == PROMPT
        assert sample == dict.fromkeys(("answer", "completion", "messages")) | row
    plain = prompts(tmp_path, rows[:1], template=False)
    assert plain.tokenizer.decode(plain[0]["prompt_ids"]) == "Well?"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"question": "Well?"}, "'question', and no \"prompt\""),
        ({"prompt": ""}, 'no "prompt"'),
        ({"prompt": [ASKED, YES]}, "ends with an answer already"),
        ({"prompt": PROMPT}, "would be applied twice"),
    ],
)
def test_a_bad_prompt_is_refused_with_its_line(tmp_path, row, cause):
    with pytest.raises(UsageError, match=f"Line 2 of .*{cause}"):
        prompts(tmp_path, [{"prompt": "Well?"}, row])


def test_prompts_that_are_too_long_take_their_columns_with_them(tmp_path):
    rows, options = [{"prompt": "a" * n, "n": n} for n in (2, 9, 3)], {"template": False, "max_length": 5}
    with pytest.raises(UsageError, match=r"1 of 3 prompts .* line 2 of"):
        prompts(tmp_path, rows, **options)
    with pytest.raises(UsageError, match="'error', 'drop'"):
        prompts(tmp_path, rows, too_long="cut", **options)
    kept = prompts(tmp_path, rows, too_long="drop", **options)
    assert [(len(row["prompt_ids"]), row["n"]) for row in kept] == [(2, 2), (3, 3)]
    assert kept.file_of(1) == "rows.jsonl:3"


def test_a_call_of_a_tool_can_be_the_chosen_answer(tmp_path, templates):  # noqa: F811
    call = says("assistant", None, tool_calls=[call_of("look", '{"at": "OSLO"}')])
    row = {"prompt": [ASKED], "chosen": [call], "rejected": [NO], "tools": json.dumps([{"name": "look"}])}
    (prompt, chosen), (other, rejected) = sides(pairs(tmp_path, [row], tokenizer_for(templates["qwen2_5"])))
    assert prompt == other and '"look"' in prompt and "OSLO" in chosen and rejected == "No<|im_end|>\n"


@pytest.mark.slow
def test_on_every_template_both_answers_follow_the_prompt_that_transformers_writes(tmp_path, templates):  # noqa: F811
    asked = [says("user", "ASKED"), says("assistant", "EARLIER"), says("user", "AGAIN")]
    row = {"prompt": asked, "chosen": [says("assistant", "GOOD")], "rejected": [says("assistant", "BAD")]}
    same_prompt, names = [], [name for name in templates if not name.endswith("_training")]
    for name in names:
        tokenizer = tokenizer_for(templates[name])
        (prompt, chosen), (other, rejected) = sides(pairs(tmp_path, [row], tokenizer, max_length=10_000))
        assert prompt == other and "AGAIN" in prompt and chosen.replace("GOOD", "BAD") == rejected != chosen, name
        ours = tokenizer.decode(prompts(tmp_path, [row], tokenizer, max_length=10_000)[0]["prompt_ids"])
        if "strftime_now" not in templates[name]:
            forms = (asked, [m | {"content": [{"type": "text", "text": m["content"]}]} for m in asked])
            assert ours in (_rendered(tokenizer, form) for form in forms), name
        same_prompt.append(ours == prompt)
    assert len(names) > 100 and sum(same_prompt) > 0.8 * len(names)  # the others open a block of reasoning


def _rendered(tokenizer, messages):
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:
        return None
