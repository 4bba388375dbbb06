"""Many architectures, tiny and with random weights, against a plain loop on the model's own loss."""

import copy

import pytest
import torch

from tests.support import files, huggingface

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
SEQ2SEQ = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4, "attn_layer_indices": [1]}
ARCHITECTURES = {
    "llama": ("CausalLM", DECODER | {"tie_word_embeddings": True}),
    "mistral": ("CausalLM", DECODER | {"sliding_window": 3}),
    "qwen2": ("CausalLM", DECODER),
    "qwen3": ("CausalLM", DECODER),
    "gemma2": ("CausalLM", DECODER | {"final_logit_softcapping": 0.5}),
    "gemma3_text": ("CausalLM", DECODER),
    "phi3": ("CausalLM", DECODER),
    "granite": ("CausalLM", DECODER | {"logits_scaling": 4.0}),
    "gpt2": ("CausalLM", {"n_embd": 16, "n_layer": 2, "n_head": 2}),
    "gpt_neox": ("CausalLM", SIZES),
    "opt": ("CausalLM", SIZES | {"ffn_dim": 32, "word_embed_proj_dim": 16}),
    "bloom": ("CausalLM", {"hidden_size": 16, "n_layer": 2, "n_head": 2}),
    "mixtral": ("CausalLM", DECODER | BALANCED | {"num_local_experts": 4}),
    "qwen3_moe": ("CausalLM", DECODER | BALANCED | {"num_experts": 4, "moe_intermediate_size": 16}),
    "gpt_oss": ("CausalLM", DECODER | BALANCED | {"num_local_experts": 4}),
    "bamba": ("CausalLM", DECODER | MAMBA | {"z_loss_coefficient": 0.01}),
    "bert": ("SequenceClassification", SIZES),
    "roberta": ("TokenClassification", SIZES),
    "t5": ("Seq2SeqLM", {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}),
    "bart": ("Seq2SeqLM", SEQ2SEQ | {"encoder_attention_heads": 2, "decoder_attention_heads": 2}),
    "vit": ("ImageClassification", SIZES | {"image_size": 8, "patch_size": 4}),
}
QUICK = ("llama", "gpt2", "mixtral", "bert", "t5")


def opener(kind):
    return getattr(pytest.importorskip("transformers"), f"AutoModelFor{kind}")


def save_tiny(folder, name):
    """Stored in bfloat16, as most are. It has no dropout, which a plain loop would draw otherwise."""
    kind, sizes = ARCHITECTURES[name]
    ids = {"vocab_size": 300, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
    config = pytest.importorskip("transformers").AutoConfig.for_model(name, **ids, **sizes, initializer_range=0.2)
    config.update({key: 0.0 for key, value in config.to_dict().items() if "drop" in key and isinstance(value, float)})
    torch.manual_seed(0)
    opener(kind).from_config(config).bfloat16().save_pretrained(folder)
    huggingface.tokenizer().save_pretrained(folder)
    return str(folder)


def samples_and_batch(kind):
    """Samples of unequal lengths, and all of them as the model's own arguments."""
    generator = torch.Generator().manual_seed(0)
    samples = []
    for length in (5, 9, 3, 7):
        ids = torch.randint(3, 300, (length,), generator=generator).tolist()
        labels = {
            "CausalLM": [-100, -100, *ids[2:]],
            "Seq2SeqLM": ids[::2],
            "TokenClassification": [token % 2 for token in ids],
        }.get(kind, ids[0] % 2)
        pixels = torch.rand(3, 8, 8, generator=generator).tolist()
        samples.append({"pixel_values": pixels} if kind == "ImageClassification" else {"input_ids": ids})
        samples[-1]["labels"] = labels

    def stacked(key, fill):
        values = [torch.tensor(sample[key]) for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(values, True, fill) if values[0].ndim else torch.stack(values)

    batch = {key: stacked(key, -100 if key == "labels" else 0) for key in samples[0]}
    return samples, batch | ({"attention_mask": (batch["input_ids"] > 0).long()} if "input_ids" in batch else {})


@pytest.mark.parametrize("with_lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES])
def test_steps_are_those_of_a_plain_loop_and_the_export_is_that_model(tmp_path, exported, name, with_lora):
    peft, (train, export, out), kind = pytest.importorskip("peft"), exported, ARCHITECTURES[name][0]
    folder, (samples, batch) = save_tiny(tmp_path / "model", name), samples_and_batch(kind)
    lora = {"r": 2, "target_modules": ["q_proj", "v_proj"] if name == "bamba" else "all-linear"}
    configs = {
        "model": {"name": "huggingface", "model": folder} | ({"lora": lora} if with_lora else {}),
        "data": {"train": samples},
        "train": {"batch_size": 4, "iters": 3, "log_every": 1},
    }
    trainer = train("language_model" if kind == "CausalLM" else "huggingface", configs)

    plain = opener(kind).from_pretrained(folder, dtype=torch.float32)
    if with_lora:
        task = trainer.model.active_peft_config.task_type
        head = ["classifier"] if kind == "TokenClassification" else None  # without which peft fails on "all-linear"
        plain = peft.get_peft_model(plain, peft.LoraConfig(**copy.deepcopy(lora), task_type=task, modules_to_save=head))
        first = type(trainer)(trainer.configs).model.state_dict()  # the adapter starts at random
        plain.load_state_dict({key: value for key, value in first.items() if ".lora_" in key}, strict=False)
    optimizer, losses = torch.optim.AdamW(plain.train().parameters()), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := plain(**batch).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[2] < losses[0]
    assert list(files.curve(trainer.configs["out_dir"], "train/loss").values()) == pytest.approx(losses, rel=1e-5)

    def assert_is_plain(model):
        torch.testing.assert_close(model.eval()(**batch).logits, plain.eval()(**batch).logits, rtol=1e-3, atol=1e-3)

    assert_is_plain(trainer.model)
    status, said = export()
    assert status == 0, said
    if with_lora:
        assert_is_plain(peft.PeftModel.from_pretrained(opener(kind).from_pretrained(folder, dtype=torch.float32), out))
        status, said = export("--merge", "--overwrite")
        assert status == 0, said
    assert_is_plain(opener(kind).from_pretrained(out))
