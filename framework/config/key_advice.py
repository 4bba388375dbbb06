"""Which keys, at the top of a config or in `data`, were plainly meant for Samerun, and what to write instead."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import BaseModel

from framework.config import settings
from framework.config.plain import value_at
from framework.errors import nearest

_SECTIONS: dict[str, type[BaseModel]] = {
    "train": settings.TrainSettings,
    "data": settings.DataSettings,
    "optim": settings.OptimSettings,
    "checkpoint": settings.CheckpointSettings,
    "eval": settings.EvalSettings,
    "distributed": settings.DistributedSettings,
    "ema": settings.EmaSettings,
}
# Keys of ours that anybody might choose for a note.
_EVERYDAY_WORDS = {"name", "mode", "every", "enabled", "keep", "root", "groups", "parts", "profile", "mirror", "decay"}
_EVERYDAY_WORDS |= {"timeout", "backend", "generate", "predict", "train", "shard"}

# Our key, and the names that it has in other trainers.
_OTHER_NAMES = {
    "optim": "optimizer optimiser optimizers optim_wrapper",
    "optim.lr": "lr learning_rate base_lr",
    "optim.weight_decay": "weight_decay wd",
    "optim.momentum": "momentum",
    "optim.scheduler": "lr_scheduler lr_schedule lr_scheduler_type param_scheduler",
    "optim.warmup": "warmup_steps warmup_iters warmup_epochs warmup_ratio",
    "optim.clip_grad_norm": "grad_clip clip_grad gradient_clip gradient_clipping gradient_clip_val max_grad_norm",
    "train.epochs": "num_epochs n_epochs max_epochs num_train_epochs",
    "train.iters": "iterations max_iter max_iters max_steps num_steps train_steps total_steps",
    "train.batch_size": "batchsize global_batch_size train_batch_size",
    "train.micro_batch_size": "per_device_train_batch_size gradient_accumulation_steps accumulate_grad_batches "
    "grad_accum grad_accum_steps accumulation_steps",
    "train.precision": "amp use_amp fp16 bf16 mixed_precision",
    "train.activation_checkpointing": "gradient_checkpointing",
    "train.log_every": "log_interval logging_steps log_every_n_steps",
    "checkpoint": "checkpoints checkpointing",
    "checkpoint.every": "save_every save_steps save_interval checkpoint_every",
    "checkpoint.keep": "save_total_limit save_top_k",
    "eval": "evaluation",
    "eval.every": "eval_every eval_steps eval_interval val_check_interval check_val_every_n_epoch",
    "eval.batch_size": "eval_batch_size val_batch_size per_device_eval_batch_size",
    "eval.monitor": "metric_for_best_model",
    "eval.patience": "early_stopping",
    "ema.decay": "ema_decay",
    "distributed.shard": "fsdp",
    "seed": "random_seed",
    "track": "trackers report_to wandb tensorboard mlflow",
    "data.num_workers": "workers n_workers dataloader_num_workers",
    "data.root": "data_root",
    "data.train": "train_data train_dataset",
    "data.evaluate.val": "val_data val_dataset eval_dataset",
}
_OUR_KEY = {name: ours for ours, names in _OTHER_NAMES.items() for name in names.split()}
_SAME_NAMES = {
    "dpo": "beta loss label_smoothing sft_weight",
    "grpo": "rewards reward_weights generations eval_generations max_new_tokens cut_off temperature top_k top_p "
    "scale_rewards updates epsilon epsilon_high beta",
}
_OF_TRL = {
    "dpo": {"loss_type": "dpo.loss"},
    "grpo": {
        "reward_funcs": "grpo.rewards",
        "num_generations": "grpo.generations",
        "max_completion_length": "grpo.max_new_tokens",
        "num_iterations": "grpo.updates",
        "mask_truncated_completions": "grpo.cut_off",
    },
}
_OF_BOTH = {"ref_model": "train.auxiliary_models.reference", "lora": "model.lora", "peft_config": "model.lora"}
_OF_BOTH |= dict.fromkeys(("max_length", "max_prompt_length"), "data.train.max_length")
MIXING_KEYS = ("mixup", "cutmix", "mix_probability", "cutmix_share")
_AT_THE_TOP = ("criterion", "metrics", "criterion.label_smoothing")
_IN_CLASSIFICATION = {
    **{key.rpartition(".")[2]: key for key in _AT_THE_TOP},
    **dict.fromkeys(("prob", "probability", "mixup_prob"), "mix_probability"),
    **dict.fromkeys(("switch_prob", "mixup_switch_prob"), "cutmix_share"),
    "cutmix_alpha": "cutmix",
}
_SPLITS = ("val", "valid", "validation", "dev", "test")
_WITHOUT_A_KEY = {
    "mixup cutmix": "With the task classification, move it into that section. Or else mix in your compute_loss.",
    "label_smoothing": "Give it to your loss, or to the criterion of the task classification.",
    "sampler": "Use the dataset weighted, or give your trainer an epoch_indices method.",
    "collate_fn": "Give your trainer a collate method.",
    "transform transforms": "Give it to the dataset, in that dataset's entry.",
    "device devices gpus num_gpus nproc": "Use the flags --device and --nproc.",
    "resume resume_from resume_from_checkpoint": "Use --trainer_mode train_resume, or --resume_from.",
    "output_dir save_dir work_dir": "Use --out_dir, or out_dir in a script.",
    "extends": "Only the launcher reads it. In a script, merge the dicts yourself.",
    "criterion metrics": "Only classification and regression read it. Compute it in compute_loss or eval_step.",
}
_INSTEAD = {name: advice for names, advice in _WITHOUT_A_KEY.items() for name in names.split()}


def advice_for(section: str, key: str, configs: Mapping[str, Any]) -> str | None:
    """None for a key that may well be the user's own, or that asks for nothing. `section` is "" or "data"."""
    present = configs[section] if section else configs
    value = present[key]
    if value is None:
        return None
    if key in _INSTEAD:
        return _INSTEAD[key] if value else None
    if _is_a_path_of_ours(key):
        return "A key with dots works only beside extends. Write it as nested dicts."
    meant = _elsewhere(section, key, value) or _misspelt(section, key, present)
    if meant is None or value_at(meant.split("."), configs) == value:  # which only repeats what the run does anyway
        return None
    return f"Did you mean {meant}?"


def advice_for_task(key: str, task_keys: Collection[str]) -> str | None:
    """For a key at the top, which belongs in the section of the trainer's task, or is TRL's name for one of ours."""
    task = next((task for task in _OF_TRL if task in task_keys), None)
    if task is None:
        return None
    meant = _OF_TRL[task].get(key) or _OF_BOTH.get(key) or (key in _SAME_NAMES[task].split() and f"{task}.{key}")
    return f"Did you mean {meant}?" if meant else None


def advice_in_classification(key: str) -> str | None:
    """The section may have keys of the user's own."""
    is_near = any(word in key.lower().replace("_", "") for word in ("mixup", "cutmix", "mixprob"))
    meant = _IN_CLASSIFICATION.get(key) or nearest(key, MIXING_KEYS, cutoff=0.0 if is_near else 0.75)
    if meant is None:
        return None
    return f"Did you mean {meant if meant in _AT_THE_TOP else f'classification.{meant}'}?"


def _is_a_path_of_ours(key: str) -> bool:
    return "." in key and key.partition(".")[0] in (*_SECTIONS, "model")


def _elsewhere(section: str, key: str, value: Any) -> str | None:
    if section == "data" and key in _SPLITS:
        return None if isinstance(value, int | float) else f"data.evaluate.{key}"
    if section == "data" and key in ("eval", "evaluation"):
        return "data.evaluate"
    if key in _OUR_KEY or key in _EVERYDAY_WORDS:
        return _OUR_KEY.get(key)
    return next((f"{name}.{key}" for name, kind in _SECTIONS.items() if key in kind.model_fields), None)


def _misspelt(section: str, key: str, present: Mapping[str, Any]) -> str | None:
    """Being spelt alike is not enough: a `date` is no `data`, and a `speed` no `seed`."""
    unset = (_SECTIONS[section] if section else settings.Settings).model_fields.keys() - present.keys()
    if (meant := nearest(key, unset, cutoff=0.7)) is None:
        return None
    value, path = present[key], f"{section}.{meant}".lstrip(".")
    inside = {*_SECTIONS[path].model_fields, "lr"} if path in _SECTIONS else set()
    inside = inside if path == "optim" else inside - {"name"}
    has_its_keys = isinstance(value, Mapping) and not inside.isdisjoint(value)
    has_its_letters = set(key.lower()) - {"_", "-"} == set(meant) - {"_"}
    is_long_and_close = len(meant) > 6 and nearest(key, [meant], cutoff=0.88) is not None
    return path if has_its_keys or has_its_letters or is_long_and_close else None
