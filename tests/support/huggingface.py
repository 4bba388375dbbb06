"""Tiny Hugging Face models and a tokenizer, made here and saved as a hub would have them."""

import itertools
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


def byte_tokenizer(template=CHATML, tags=("<|im_start|>", "<|im_end|>")):
    """One token for each byte and for each tag. Its end of text is not the end of a turn, as in a base model."""
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    core = Tokenizer(models.BPE({text: n for n, text in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(["<eos>", "<bos>", *sorted(set(tags))])
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>", bos_token="<bos>")
    made.chat_template = template
    return made


def says(role, content, **more):
    return {"role": role, "content": content, **more}


def call_of(name, arguments):
    return {"type": "function", "id": "call00001", "function": {"name": name, "arguments": arguments}}


def trained_parts(dataset, index=0):
    """The text of each stretch of targets in a sample of the chat dataset."""
    runs = itertools.groupby(dataset[index]["labels"].tolist(), lambda label: label != -100)
    return [dataset.tokenizer.decode(list(run)) for is_target, run in runs if is_target]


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
