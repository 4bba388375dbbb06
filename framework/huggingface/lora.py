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
    lacking = _lacking(report)
    new_weights = [parameter for name, parameter in network.named_parameters() if name in lacking]
    listed = options.get("modules_to_save", new_layers(network, report)) or []
    # peft trains these heads in full, and fails if it has put an adapter on them before it finds that out.
    heads = [name for name, _ in network.named_children() if name in _HEADS.get(options["task_type"], ())]
    options["modules_to_save"] = (
        list(dict.fromkeys([*([listed] if isinstance(listed, str) else listed), *heads])) or None
    )
    if type(network).__module__.endswith("modeling_gpt2"):  # peft would find that out, with a warning
        options.setdefault("fan_in_fan_out", True)
    try:
        adapted = peft.get_peft_model(network, peft.LoraConfig(**{"revision": revision} | options))
    except (ValueError, TypeError) as error:
        fix = 'Correct it. "target_modules": "all-linear" fits most models.'
        raise UsageError(f"model.lora: peft refuses this: {str(error).splitlines()[0].rstrip('.')}. {fix}") from None
    _train_new_weights(adapted, new_weights)
    train_in_float32(adapted)
    return adapted


def _lacking(report: Mapping[str, Any]) -> set[str]:
    return {*report["missing_keys"], *(key[0] for key in report["mismatched_keys"])}


def new_layers(network: nn.Module, report: Mapping[str, Any]) -> list[str]:
    """Those with weights that the pretrained files lack."""
    lacking = _lacking(report)
    return sorted({name.rpartition(".")[0] for name, _ in network.named_parameters() if name in lacking} - {""})


def _train_new_weights(adapted: nn.Module, new: list[nn.Parameter]) -> None:
    """Those that peft has not replaced with a copy that trains, because the config has its own modules_to_save."""
    in_use = {parameter for name, parameter in adapted.named_parameters() if ".original_module." not in name}
    for parameter in new:
        if parameter in in_use and parameter.is_floating_point():
            parameter.requires_grad_()
