"""A `huggingface` entry with an architecture in place of pretrained weights, and the tokenizer "bytes"."""

import copy
import itertools
import json

import pytest
import torch

from framework import UsageError
from framework.huggingface.loading import load_model, load_tokenizer, tokenizer_of_model
from framework.tasks.huggingface import HuggingFaceTrainer
from framework.tasks.language_model import LanguageModelTrainer
from tests.support import huggingface
from tests.support.huggingface import says, write_rows
from tests.tasks.test_architectures import ARCHITECTURES, QUICK, SIZES, opener

transformers = pytest.importorskip("transformers")

LLAMA = {"name": "huggingface", "architecture": "llama", "tokenizer": "bytes", **SIZES}
TEXT = "Zoë said , \t“e\u0301 日本” 🙂\x00\r\n"
SAMPLES = [list(b"to be or not"), list(b"that is the question")]


def sizes_of(name):
    """Without the one key that the architecture would ignore."""
    return {key: value for key, value in ARCHITECTURES[name][1].items() if (name, key) != ("opt", "intermediate_size")}


def built(entry, seed=0):
    configs = {"seed": seed, "model": entry, "data": {"train": SAMPLES}, "train": {"batch_size": 2, "iters": 1}}
    return LanguageModelTrainer(configs | {"out_dir": "run"}).model


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES])
def test_the_weights_are_distributed_as_those_of_from_config(name):
    kind, sizes = ARCHITECTURES[name][0], sizes_of(name) | ({} if name == "vit" else {"tokenizer": "bytes"})
    torch.manual_seed(0)
    models = [load_model(architecture=name, auto_class=f"AutoModelFor{kind}", **sizes) for _ in range(8)]
    plain = [opener(kind).from_config(copy.deepcopy(models[0].config)) for _ in models]
    ours, theirs = ([dict(m.named_parameters()) | dict(m.named_buffers()) for m in ms] for ms in (models, plain))
    assert ours[0].keys() == theirs[0].keys()  # so the same weights are tied
    for key in ours[0]:
        mine, expected = (torch.stack([each[key].detach() for each in ms]).double() for ms in (ours, theirs))
        assert type(ours[0][key]) is type(theirs[0][key])
        is_fixed = (expected == expected[0]).all(0)  # such as a norm's weight, or the row of the padding
        assert torch.equal((mine == mine[0]).all(0), is_fixed) and torch.equal(mine[0, is_fixed], expected[0, is_fixed])
        if not is_fixed.all():  # the test of Kolmogorov and Smirnov, at a level of about 1e-6
            mine, expected = (values[:, ~is_fixed].flatten().sort().values for values in (mine, expected))
            distance = (torch.searchsorted(expected, mine) - torch.arange(len(mine))).abs().max() / len(mine)
            assert distance < 3.8 / len(mine) ** 0.5, key


def test_the_weights_follow_from_the_seed_and_no_two_matrices_are_alike():
    first = built(LLAMA).state_dict()
    torch.rand(3)
    again, other = built(LLAMA).state_dict(), built(LLAMA, seed=1).state_dict()
    assert all(torch.equal(first[key], again[key]) for key in first)
    starts = [weight.flatten()[:8] for weights in (first, other) for weight in weights.values() if weight.ndim == 2]
    assert not any(torch.equal(a, b) for a, b in itertools.combinations(starts, 2))


def test_a_saved_config_gives_its_sizes_and_tokenizer_but_not_its_weights(tmp_path):
    sizes = SIZES | {"num_hidden_layers": 4, "num_key_value_heads": 1, "vocab_size": 320, "head_dim": 8}
    transformers.Gemma2Config(**sizes, dtype="bfloat16").save_pretrained("saved")
    huggingface.tokenizer().save_pretrained("saved")
    entry = {"name": "huggingface", "architecture": "saved", "num_hidden_layers": 3}
    model = built(entry)
    assert type(model) is transformers.Gemma2ForCausalLM and model.dtype == torch.float32
    assert (len(model.model.layers), *model.lm_head.weight.shape) == (3, 320, 16)
    assert tokenizer_of_model(entry).eos_token == "<|im_end|>"
    assert built(entry | {"tokenizer": "bytes"}).config.vocab_size == 258


def test_the_vocabulary_and_the_ids_follow_from_the_tokenizer_unless_given():
    def ids(**changes):
        config = built(LLAMA | changes).config
        return config.vocab_size, config.bos_token_id, config.eos_token_id, config.pad_token_id

    assert ids() == (258, 256, 256, 257)
    assert ids(vocab_size=320, bos_token_id=2) == (320, 2, 256, 257)
    load_tokenizer("bytes", pad_token="<|endoftext|>").save_pretrained("pads_with_its_end")
    assert ids(tokenizer="pads_with_its_end")[2:] == (256, None)  # or the end's embedding would never train


def test_keys_that_a_config_does_not_declare_but_uses_are_taken():
    model = built(LLAMA | {"architecture": "qwen2", "num_key_value_heads": 1, "head_dim": 4, "rope_theta": 100.0})
    assert model.model.rotary_emb.inv_freq.tolist() == pytest.approx([1, 0.1])
    gpt2 = {"name": "huggingface", "architecture": "gpt2", "hidden_size": 8, "n_head": 2, "num_hidden_layers": 1}
    assert built(gpt2).lm_head.weight.shape == (50257, 8)


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"hiden_size": 8}, "model.hiden_size: LlamaConfig has no such key.*hidden_size"),
        ({"n_layer": 8}, "model.n_layer: LlamaConfig has no such key"),
        ({"max_length": 8}, "model.max_length: LlamaConfig has no such key"),
        ({"architecture": "gemma3", "text_config": {}}, "model.hidden_size: Gemma3Config has no such key"),
        ({"architecture": "lama"}, "'lama' is no model type.*llama"),
        ({"num_attention_heads": 3}, "LlamaConfig refuses these values.*multiple"),
        ({"vocab_size": 256}, "the tokenizer has 258 tokens"),
        ({"tokenizer": True}, "model.tokenizer should be a name"),
        ({"model": "gpt2"}, "This has both"),
        ({"architecture": None}, "This has neither"),
        ({"lora": True}, "lora is for pretrained weights"),
    ],
)
def test_a_mistaken_entry_is_refused(changes, said):
    with pytest.raises(UsageError, match=said):
        built(LLAMA | {"local_files_only": True} | changes)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen2"])
def test_a_run_predicts_and_its_export_opens_with_the_same_logits_and_tokens(exported, name):
    train, export, out = exported
    entry = {"name": "huggingface", "architecture": name, "tokenizer": "bytes", **sizes_of(name)}
    data = {"train": SAMPLES, "evaluate": {"val": SAMPLES}}
    configs = {"model": entry, "data": data, "train": {"batch_size": 2, "iters": 2}}
    trainer = train("language_model", configs | {"eval": {"generate": {"max_new_tokens": 4}}})
    status, said = export()
    assert status == 0 and "with its tokenizer" in said
    assert ("for PreTrainedTokenizerFast" in said) == (name == "qwen2")
    kind = transformers.PreTrainedTokenizerFast if name == "qwen2" else transformers.AutoTokenizer
    model, tokenizer = opener("CausalLM").from_pretrained(out), kind.from_pretrained(out)
    inputs = tokenizer(TEXT, return_tensors="pt")
    assert inputs.input_ids.tolist() == [list(TEXT.encode())] and tokenizer.decode(inputs.input_ids[0]) == TEXT
    assert (len(tokenizer), tokenizer.eos_token_id, model.generation_config.eos_token_id) == (258, 256, 256)
    assert torch.equal(model(**inputs).logits, trainer.model.eval()(**inputs).logits)
    rows = [json.loads(line) for line in trainer.write_predictions()["val"].read_text().splitlines()]
    expected = [model.generate(torch.tensor([ids]), max_new_tokens=4)[0, len(ids) :] for ids in SAMPLES]
    assert [row["text"] for row in rows] == tokenizer.batch_decode(expected, skip_special_tokens=True)


def test_a_chat_dataset_and_a_classifier_take_the_entrys_tokenizer(tmp_path):
    path = write_rows(tmp_path / "chats.jsonl", [{"messages": [says("user", "hi"), says("assistant", "yo")]}])
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    configs = {"out_dir": "run", "model": LLAMA, "train": {"batch_size": 1, "iters": 1}}
    chat = {"data": {"train": {"name": "chat", "path": path, "template": template}}}
    assert huggingface.trained_parts(LanguageModelTrainer(configs | chat).train_data) == ["yo<|endoftext|>"]
    with pytest.raises(UsageError, match='needs a "tokenizer"'):
        LanguageModelTrainer(configs | chat | {"model": LLAMA | {"tokenizer": None}})
    section = {"inputs": "text", "targets": "mood", "classes": ["sad", "calm", "glad"]}
    rows = {"model": LLAMA | {"architecture": "bert"}, "data": {"train": [{"text": "ab", "mood": "glad"}]}}
    (trainer := HuggingFaceTrainer(configs | rows | {"huggingface": section})).train()
    assert trainer.model.classifier.out_features == 3 and trainer.tokenizer("ab").input_ids == [97, 98]


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_a_model_that_sees_its_targets_is_refused(name):
    entry = LLAMA | {"architecture": name}
    assert built(entry | {"is_decoder": True}).config.is_decoder
    with pytest.raises(UsageError, match="sees the tokens that it is to predict"):
        built(entry)


def test_orthogonal_first_weights():
    entry = {"name": "huggingface", "architecture": "rwkv", "tokenizer": "bytes", "hidden_size": 16}
    weight = built(entry | {"num_hidden_layers": 2}).head.weight
    gram = weight.T @ weight
    torch.testing.assert_close(gram / gram[0, 0], torch.eye(16), atol=1e-4, rtol=0)
