"""Tiny Hugging Face models and a tokenizer, made here and saved as a hub would have them."""

import json

import pytest
import torch

from tests.support.project import ROOT

DATES = ROOT / "trainers/data/dates"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def tokenizer(template=CHATML):
    transformers = pytest.importorskip("transformers")
    import tokenizers

    core = tokenizers.ByteLevelBPETokenizer()
    specials = ["<pad>", "<|im_end|>", "<|im_start|>"]
    core.train([str(DATES / "val.jsonl")], vocab_size=300, special_tokens=specials, show_progress=False)
    core = tokenizers.Tokenizer.from_str(core.to_str())
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<|im_end|>")
    made.chat_template = template
    return made


def saved_model(folder, kind="llama"):
    transformers = pytest.importorskip("transformers")
    ids = {"vocab_size": 300, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    torch.manual_seed(0)
    if kind == "llama":
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**ids, **sizes, tie_word_embeddings=True))
    elif kind == "bert":
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        model = transformers.BertForMaskedLM(transformers.BertConfig(**ids, **sizes, **quiet))
    elif kind == "bloom":  # which takes no positions
        model = transformers.BloomForCausalLM(transformers.BloomConfig(**ids, hidden_size=16, n_layer=1, n_head=2))
    else:
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(**ids, **sizes, decoder_start_token_id=0))
    model.save_pretrained(folder / kind)
    tokenizer().save_pretrained(folder / kind)
    return str(folder / kind)


def write_rows(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def losses_of_its_own_trainer(model, batches_by_step, folder, rate):
    """Those of transformers.Trainer, which accumulates over each step's batches."""
    pytest.importorskip("accelerate")
    import transformers

    class InOrder(transformers.Trainer):
        def get_train_dataloader(self):
            return torch.utils.data.DataLoader([batch for step in batches_by_step for batch in step], batch_size=None)

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=len(batches_by_step),
        gradient_accumulation_steps=len(batches_by_step[0]),
        learning_rate=rate,
        lr_scheduler_type="constant",
        optim="adamw_torch",
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = InOrder(model, arguments, train_dataset=batches_by_step)
    trainer.train()
    return [row["loss"] for row in trainer.state.log_history if "loss" in row]


def optim_like_its_own_trainer(rate):
    return {"name": "AdamW", "lr": rate, "weight_decay": 0.0, "clip_grad_norm": 1.0}
