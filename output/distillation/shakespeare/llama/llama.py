"""A Llama with a sixth of the weights learns from that of language_model/shakespeare/llama. Train that first.

Needs --set data.root=FOLDER, with input.txt in it.
"""

from pathlib import Path

TEACHER = Path(__file__).parents[3] / "language_model" / "shakespeare" / "llama"
speeches = {"name": "documents", "path": "input.txt", "separator": "\n\n", "length": 128, "held_out": 0.03}


def llama(width: int, layers: int) -> dict[str, object]:
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    others = {"num_attention_heads": 4, "max_position_embeddings": 128, "tokenizer": "bytes"}
    return {"name": "huggingface", "architecture": "llama", **sizes, **others}


trainer_configs = {
    "seed": 0,
    "model": llama(width=64, layers=2),
    "distillation": {"task": "language_model", "temperature": 1.0, "hard_weight": 0.5},
    "data": {"train": speeches, "evaluate": {"val": speeches}},
    "optim": {
        "name": "Muon",
        "lr": 1e-2,
        "betas": (0.9, 0.95),
        "warmup": "50ktok",
        "scheduler": "linear",
        "clip_grad_norm": 1.0,
    },
    "train": {
        "batch_size": 16,
        "tokens": 600_000,
        "log_every": 50,
        "auxiliary_models": {"teacher": llama(width=128, layers=4) | {"pretrained": TEACHER}},
    },
    "checkpoint": {"every": None},
    "eval": {"every": None, "batch_size": 32},
}
