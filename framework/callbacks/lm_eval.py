"""`lm_eval`: the scores of lm-evaluation-harness, at each evaluation."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from framework.callbacks.callback import Benchmark, Callback, Share
from framework.errors import UsageError, import_extra
from framework.trainer_protocol import TrainerProtocol


class LmEval(Callback, Benchmark):
    """The arguments have the names and the meanings of the harness's own."""

    split = "lm_eval"
    _state_follows_batches = False

    def __init__(
        self,
        tasks: str | Path | Sequence[str | Path],
        num_fewshot: int | None = None,
        limit: float | None = None,
        batch_size: int = 8,
        max_length: int | None = None,
        apply_chat_template: bool = False,
        include_path: str | Path | None = None,
    ) -> None:
        listed = tasks if isinstance(tasks, list | tuple) else [tasks]
        for name, value, is_right, wanted in (
            ("tasks", tasks, listed and all(isinstance(task, str | Path) for task in listed), "names or YAML files"),
            ("num_fewshot", num_fewshot, num_fewshot is None or _is_count(num_fewshot, 0), "a number of examples"),
            ("limit", limit, limit is None or (type(limit) in (int, float) and limit > 0), "a number or a fraction"),
            ("batch_size", batch_size, _is_count(batch_size, 1), "a number of requests"),
            ("max_length", max_length, max_length is None or _is_count(max_length, 2), "a number of tokens"),
            ("apply_chat_template", apply_chat_template, isinstance(apply_chat_template, bool), "True or False"),
        ):
            if not is_right:
                raise UsageError(f'The callback lm_eval\'s "{name}" should be {wanted}, not {value!r}.')
        self._names, self._include_path = [str(task) for task in listed], str(include_path) if include_path else None
        self._batch_size, self._max_length = batch_size, max_length
        self._options: dict[str, Any] = {
            "num_fewshot": num_fewshot,
            "limit": limit,
            "apply_chat_template": apply_chat_template,
        }
        self.state_key = f"lm_eval {' '.join(Path(name).name for name in self._names)}"

    def setup(self, trainer: TrainerProtocol) -> None:
        """An export or a prediction needs neither the harness nor its data."""
        self._trainer = trainer
        vars(self).pop("_harness", None)  # of the stage before, which had another model
        if trainer.settings.trains and trainer.settings.eval.enabled:
            if not trainer.eval_data:
                raise UsageError(
                    "lm_eval runs at each evaluation, and this run has none. Add a split to data.evaluate."
                )
            _ = self._harness  # a download may take longer than an evaluation is allowed to

    @cached_property
    def _harness(self) -> Any:
        for module in ("lm_eval", "accelerate", "transformers"):
            import_extra(module, module, "The callback lm_eval", "pip install 'lm-eval[hf]'")
        from framework.huggingface.harness import Harness, load_tasks, wrap_model

        trainer = self._trainer
        model = wrap_model(
            trainer.model, getattr(trainer, "tokenizer", None), trainer.device, self._batch_size, self._max_length
        )
        tasks = load_tasks(self._names, self._include_path, warns=trainer.rank == 0)
        return Harness(model, tasks, **self._options)

    def scores(self, share: Share, is_trial: bool) -> dict[str, float]:
        return self._harness.scores(share, is_trial)  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return self._options | {"max_length": self._max_length}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.has_changed |= state != self.state_dict()


def _is_count(value: Any, least: int) -> bool:
    return type(value) is int and value >= least
