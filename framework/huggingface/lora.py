"""The key `lora` of a `huggingface` model entry."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from framework.errors import UsageError, import_extra, suggest
from framework.huggingface.kinds import is_for
from framework.huggingface.precision import train_in_float32

# peft's name for the kind of model, by the end of its auto class's name. It tells peft which heads to train.
_PEFT_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
    "QuestionAnswering": "QUESTION_ANS",
}
_HEADS = {"TOKEN_CLS": ("classifier", "score"), "QUESTION_ANS": ("qa_outputs",)}


def with_lora(network: nn.Module, lora: Any, report: Mapping[str, Any], revision: str | None) -> Any:
    """`report` is what `from_pretrained` said about the weights that it found."""
    peft = import_extra("peft", "peft", "model.lora")
    if not (lora is True or isinstance(lora, Mapping)):
        raise UsageError(f'model.lora should be True, or the arguments of LoraConfig like {{"r": 16}}, not {lora!r}.')
    options, known = {} if lora is True else dict(lora), inspect.signature(peft.LoraConfig).parameters
    for name in options.keys() - known:
        raise UsageError(f"model.lora.{name}: LoraConfig takes no such argument. {suggest(name, known)}")
    options.setdefault("task_type", next((task for kind, task in _PEFT_TASKS.items() if is_for(network, kind)), None))
    # What the pretrained files lack is random, so it must train, and be a part of the adapter.
    lacking = {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}
    new = {name: p for name, p in network.named_parameters() if name in lacking}
    given = options.get("modules_to_save") or []
    # peft trains these heads in full, and fails if it has put an adapter on them before it finds that out.
    heads = [name for name, _ in network.named_children() if name in _HEADS.get(options["task_type"], ())]
    chosen = [*([given] if isinstance(given, str) else given), *heads]
    options["modules_to_save"] = _modules_to_save(network, list(dict.fromkeys(chosen)), sorted(new)) or None
    if type(network).__module__.endswith("modeling_gpt2"):  # peft would find that out, with a warning
        options.setdefault("fan_in_fan_out", True)
    try:
        adapted = peft.get_peft_model(network, peft.LoraConfig(**{"revision": revision} | options))
    except (ValueError, TypeError) as error:
        fix = 'Correct it. "target_modules": "all-linear" fits most models.'
        raise UsageError(f"model.lora: peft refuses this: {str(error).splitlines()[0].rstrip('.')}. {fix}") from None
    _train_new_weights(adapted, list(new.values()))
    train_in_float32(adapted)
    return adapted


def _modules_to_save(network: nn.Module, chosen: list[str], new_weights: list[str]) -> list[str]:
    """The user's, and the layers with new weights. peft takes a module whose name ends with an item of the list."""
    for owner in sorted({name.rpartition(".")[0] for name in new_weights}):
        parts = owner.split(".")
        is_covered = any(".".join(parts[: n + 1]).endswith(tuple(chosen)) for n in range(len(parts)))
        # A layer that holds others would train in full, with all of them.
        holds_others = any(f"{owner}.{n}" not in new_weights for n, _ in _inner_weights(network.get_submodule(owner)))
        if owner and not is_covered and not holds_others:
            chosen.append(owner)
    return chosen


def _inner_weights(module: nn.Module) -> list[tuple[str, nn.Parameter]]:
    return [(name, parameter) for name, parameter in module.named_parameters() if "." in name]


def _train_new_weights(adapted: nn.Module, new: list[nn.Parameter]) -> None:
    """Those that peft has not replaced with a copy that trains, such as a new token that a whole encoder holds."""
    in_use = {parameter for name, parameter in adapted.named_parameters() if ".original_module." not in name}
    for parameter in new:
        if parameter in in_use and parameter.is_floating_point():
            parameter.requires_grad_()
