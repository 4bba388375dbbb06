"""Weights that are computed one at a time, against the same code on ordinary tensors."""

import copy

import pytest
import torch
from torch import nn

from framework import UsageError
from framework.checkpoint.pretrained import load_pretrained
from framework.config.settings import PretrainedSettings
from framework.huggingface.deferred import Deferred, deferred_draws, deferring, values_of
from framework.huggingface.loading import load_model
from tests.tasks.test_architectures import ARCHITECTURES, QUICK, SIZES, opener, save_tiny

transformers = pytest.importorskip("transformers")

NEW = {"architecture": "llama", "auto_class": "AutoModelForCausalLM", "vocab_size": 50, "tie_word_embeddings": True}


def assert_same(model, expected):
    mine, theirs = (dict(m.named_parameters()) | dict(m.named_buffers()) for m in (model, expected))
    assert list(mine) == list(theirs)  # so the same weights are tied
    for key, tensor in mine.items():
        assert (tensor.dtype, tensor.requires_grad) == (theirs[key].dtype, theirs[key].requires_grad), key
        assert torch.equal(values_of(tensor), theirs[key]), key


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES])
def test_a_models_files_give_the_weights_of_from_pretrained(tmp_path, name):
    kind = opener(ARCHITECTURES[name][0])
    kind.from_pretrained(save_tiny(tmp_path / "one", name)).save_pretrained(tmp_path / "several", max_shard_size=3000)
    for folder in (tmp_path / "one", tmp_path / "several"):
        with deferring():
            model = load_model(str(folder))
        assert all(isinstance(p, Deferred) for p in model.parameters() if p.ndim > 1)
        assert not any(isinstance(buffer, Deferred) for buffer in model.buffers())
        assert_same(model, kind.from_pretrained(folder, dtype=torch.float32))


@pytest.mark.parametrize(
    ("options", "is_deferred"),
    [
        ({"lora": True, "dtype": "bfloat16"}, True),
        ({"lora": {"use_dora": True, "modules_to_save": ["lm_head"]}, "dtype": "bfloat16"}, True),
        ({"lora": {"init_lora_weights": "orthogonal"}}, True),
        ({"lora": {"trainable_token_indices": [1, 2]}}, True),
        ({"lora": True, "auto_class": "AutoModelForSequenceClassification"}, True),
        ({"vocab_size": 310, "ignore_mismatched_sizes": True}, True),
        ({"lora": {"init_lora_weights": "pissa"}}, False),
        ({"lora": True, "quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, False),
    ],
    ids=["lora", "dora", "orthogonal", "tokens", "new head", "other size", "pissa", "quantized"],
)
def test_what_is_drawn_beside_the_files_has_the_same_bits(tmp_path, options, is_deferred):
    for package in ("peft", "bitsandbytes") if "quantization_config" in options else ("peft",):
        pytest.importorskip(package)
    folder = save_tiny(tmp_path, "qwen2")
    torch.manual_seed(0)
    expected, next_draw = load_model(folder, **copy.deepcopy(options)), torch.rand(1)
    torch.manual_seed(0)
    with deferring():
        model = load_model(folder, **options)
    assert torch.rand(1) == next_draw
    assert any(isinstance(parameter, Deferred) for parameter in model.parameters()) == is_deferred
    assert_same(model, expected)


@pytest.mark.parametrize("is_deferred", [False, True])
def test_pretrained_takes_an_index_of_safetensors_files(tmp_path, is_deferred):
    (saved := load_model(**NEW, **SIZES)).save_pretrained(tmp_path, max_shard_size=3000)
    settings = PretrainedSettings(path=(index := tmp_path / "model.safetensors.index.json"))
    with deferring() if is_deferred else torch.no_grad():
        model = load_model(**NEW, **SIZES)
    load_pretrained(model, settings)
    assert isinstance(model.lm_head.weight, Deferred) == is_deferred
    assert_same(model, saved)
    (part := min(tmp_path.glob("*.safetensors"))).write_bytes(part.read_bytes()[:-1])
    with pytest.raises(UsageError, match=f"{part.name} is not a whole safetensors file"):
        load_pretrained(model, settings)
    part.unlink()
    with pytest.raises(UsageError, match=f"lists {part.name}, which is missing"):
        load_pretrained(model, settings)
    for text in ("", "[]", '{"weight_map": {"a": 1}}'):
        index.write_text(text)
        with pytest.raises(UsageError, match="is no index of safetensors files"):
            load_pretrained(model, settings)


def test_views_share_writes_and_copies_do_not():
    def work(weight):
        before, row = weight * 2, weight[1]
        weight.t()[2].zero_()
        row.add_(other := torch.ones(4))
        other.zero_()
        first, second = weight.chunk(2, 1)
        fused = torch.stack([second, first]).transpose(1, 2).bfloat16()
        weight.data = weight.data.double()
        return before, row, fused, weight.mul_(weight.sum().item())

    values = torch.randn(3, 4)
    deferred = work(Deferred.like(values, values.clone))
    assert all(isinstance(tensor, Deferred) for tensor in deferred)
    torch.testing.assert_close(tuple(map(values_of, deferred)), work(values.clone()), rtol=0, atol=0)


def test_a_constructors_own_matrices_are_deferred_and_drawn_alike_in_any_order():
    with deferred_draws():
        drawn, cut = nn.Parameter(torch.randn(90, 90) / 2), nn.init.trunc_normal_(torch.zeros(90, 90), a=-1, b=1)
    assert isinstance(drawn, Deferred) and isinstance(cut, Deferred)
    state, first = torch.get_rng_state(), (values_of(drawn), values_of(cut))
    assert torch.equal(values_of(cut), first[1]) and torch.equal(values_of(drawn), first[0])
    assert torch.equal(torch.get_rng_state(), state) and first[1].abs().max() <= 1
    assert [values.std().item() for values in first] == pytest.approx([0.5, 0.54], abs=0.03)
