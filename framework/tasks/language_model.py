"""Next-token prediction."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from framework.errors import UsageError, import_extra
from framework.registry import Factories, build_entry, subclasses_in
from framework.trainer import Trainer

NO_TARGET = -100


def huggingface(model: str, **options: Any) -> nn.Module:
    """A causal language model, by its name on the Hugging Face Hub or from a folder."""
    network = _from_pretrained("AutoModelForCausalLM", model, **options)
    network.config.use_cache = False
    return network.float()  # type: ignore[no-any-return]  # it may be stored in half precision, too coarse to train in


def load_tokenizer(name: str) -> Any:
    return _from_pretrained("AutoTokenizer", name)


def _from_pretrained(kind: str, name: str, **options: Any) -> Any:
    transformers = import_extra("transformers", "transformers", f"The Hugging Face model {name}")
    transformers.logging.disable_progress_bar()  # every rank would draw one
    try:
        return getattr(transformers, kind).from_pretrained(name, **options)
    except OSError as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"The model {name!r} cannot be loaded. Check its name and the connection. {reason}") from None


class LanguageModelTrainer(Trainer):
    """A sample is a sequence of token ids of any length. Every token counts alike, however samples are batched.

    The model maps ids to logits, or to something with `.logits`, and must be causal: padding comes last, unmasked.
    """

    def build_model(self) -> nn.Module:
        spec = self.configs.get("model")
        if isinstance(spec, Mapping) and spec.get("name") == "huggingface":
            known: Factories = {**subclasses_in(nn, nn.Module), "huggingface": huggingface}
            return build_entry(spec, "model", known=known)  # type: ignore[no-any-return]
        return super().build_model()

    def collate(self, samples: list[Any]) -> tuple[Tensor, Tensor]:
        sequences = [sample["input_ids"] if isinstance(sample, Mapping) else sample for sample in samples]
        rows = [torch.as_tensor(sequence, dtype=torch.int64) for sequence in sequences]
        # One more row, of two places, so that a batch of single tokens still has an input.
        tokens = pad_sequence([*rows, torch.full((2,), NO_TARGET)], batch_first=True, padding_value=NO_TARGET)[:-1]
        return tokens[:, :-1].clamp(min=0), tokens[:, 1:]

    def compute_loss(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        inputs, targets = batch
        outputs = self.model(inputs)
        logits = getattr(outputs, "logits", outputs).flatten(0, 1)
        total = nn.functional.cross_entropy(logits, targets.flatten(), ignore_index=NO_TARGET, reduction="sum")
        return total / self.loss_count(batch).clamp(min=1)

    def loss_count(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return (batch[1] != NO_TARGET).sum()

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        return {"perplexity": math.exp(min(metrics["loss"], 700))} if "loss" in metrics else {}
