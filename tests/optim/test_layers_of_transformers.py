"""Each parameter's layer, against the rule by names that the fine-tuning scripts of BEiT, MAE and ELECTRA use."""

import re

import pytest
import torch

from framework.optim.layers import layer_depths

transformers = pytest.importorskip("transformers")

EMBEDDINGS = r"embeddings\.|embed_tokens|embedder|wte|wpe|shared|pre_layrnorm"
TIED = {"tie_word_embeddings": True}


def built(name, **options):
    kind = getattr(transformers, name)
    with torch.device("meta"):
        return kind(kind.config_class(**options))


def by_names(model, block, exceptions=None):
    """`block` matches the path of a block. The names of these models list their blocks in order."""
    names = [name for name, _ in model.named_parameters()]
    blocks = list(dict.fromkeys(found[0] for name in names if (found := re.search(block, name))))

    def depth(name):
        for pattern, value in (exceptions or {}).items():
            if re.search(pattern, name):
                return value
        if found := re.search(block, name):
            return len(blocks) - blocks.index(found[0])
        return len(blocks) + 1 if re.search(EMBEDDINGS, name) else 0

    return {name: depth(name) for name in names}


def ours(model):
    depths = layer_depths(model)
    return {name: depths[parameter] for name, parameter in model.named_parameters()}


LAYER, IN_STAGE = r"\.(layers?|h)\.\d+\.", r"stages\.\d\.layers\.\d+\."


@pytest.mark.parametrize(
    ("name", "options", "block", "exceptions"),
    [
        ("BertForSequenceClassification", {}, LAYER, None),
        ("BertForSequenceClassification", {"num_hidden_layers": 1}, LAYER, None),
        ("BertForMaskedLM", {}, LAYER, None),
        ("RobertaForTokenClassification", {}, LAYER, None),
        ("GPT2LMHeadModel", {}, LAYER, None),
        ("LlamaForCausalLM", {}, LAYER, None),
        ("LlamaForCausalLM", TIED, LAYER, None),
        ("MixtralForCausalLM", {}, LAYER, None),
        ("T5ForConditionalGeneration", {}, r"^..coder\.block\.\d\.", {"encoder.final_layer_norm": 7}),
        ("ViTForImageClassification", {}, LAYER, None),
        ("BeitForImageClassification", {}, LAYER, None),
        ("Dinov2ForImageClassification", {}, LAYER, None),
        ("ResNetForImageClassification", {}, IN_STAGE, None),
        ("ConvNextForImageClassification", {}, IN_STAGE, {"1.downsampl": 15, "2.downsampl": 12, "3.downsampl": 3}),
        (
            "SwinForImageClassification",
            {},
            r"layers\.\d\.blocks\.\d\.",
            {"0.downsample": 10, "1.downsample": 8, "2.downsample": 2},
        ),
        ("CLIPModel", {}, LAYER, None),  # both towers have 12 blocks
    ],
)
def test_embeddings_are_lowest_and_the_head_is_highest(name, options, block, exceptions):
    model = built(name, **options)
    assert ours(model) == by_names(model, block, exceptions)


def test_an_adapter_belongs_to_its_layer():
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules="all-linear")
    model = peft.get_peft_model(built("BertForSequenceClassification", num_hidden_layers=3), lora)
    assert ours(model) == by_names(model, LAYER)
