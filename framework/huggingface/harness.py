"""Running lm-evaluation-harness on a model in training. Importing this needs the harness."""

import copy
import functools
import logging
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import transformers
from lm_eval.api.model import LM
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from torch import nn
from tqdm import tqdm

from framework.errors import UsageError, suggest
from framework.huggingface.generating import generate
from framework.huggingface.kinds import base_of, is_for, text_config
from framework.torch_compat import unwrapped

_TRIAL = 2  # documents of each task
_BATCHES_IN_A_JOB = 4  # the harness spares passes where it finds one question's choices together


class _Network:
    """What `HFLM` asks of a model. Given the module itself, it would change its mode and tie its weights anew."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self.device = model, device
        self.is_huggingface = text_config(model) is not None
        self.config = base_of(unwrapped(model)).config if self.is_huggingface else SimpleNamespace()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = self._model(*args, **kwargs)
        return SimpleNamespace(logits=getattr(outputs, "logits", outputs))

    def generate(self, **arguments: Any) -> Any:
        return generate(self._model, {}, arguments)


def wrap_model(model: nn.Module, tokenizer: Any, device: torch.device, batch_size: int, max_length: int | None) -> Any:
    network = _Network(model, device)
    if not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(
            "lm_eval needs a tokenizer of transformers. Give your trainer one, as its attribute tokenizer."
        )
    if network.is_huggingface and not is_for(unwrapped(model), "CausalLM", "Seq2SeqLM"):
        raise UsageError(f"lm_eval scores models that continue a text, which {type(model).__name__} does not.")
    if not (network.is_huggingface or max_length):
        raise UsageError('lm_eval cannot tell how many tokens your own model takes. Give the callback "max_length".')
    backend = "seq2seq" if getattr(network.config, "is_encoder_decoder", False) else "causal"
    with _logging_from(logging.ERROR):  # it warns of any model that it has not loaded itself
        own_copy = copy.deepcopy(tokenizer)  # which it gives a padding token
        return HFLM(network, backend, tokenizer=own_copy, batch_size=batch_size, max_length=max_length)


def load_tasks(names: Sequence[str], include_path: str | None, warns: bool) -> Any:
    """Each is one of the harness's tasks, groups or tags, or a YAML file."""
    files = [name for name in names if name.lower().endswith((".yaml", ".yml"))]
    for path in map(Path, [*files, *filter(None, [include_path])]):
        if not path.exists():
            raise UsageError(f"lm_eval: {path.absolute()} does not exist. Correct the path.")
    needs_index = len(files) < len(names) or any(b"group" in Path(file).read_bytes() for file in files)
    with _logging_from(logging.WARNING if warns else logging.ERROR):
        manager = _manager(include_path and str(Path(include_path).absolute()), needs_index)
        for name in names:
            if name not in files and name not in manager.all_tasks:
                raise UsageError(f"lm_eval has no task {name!r}. {suggest(name, manager.all_tasks)}")
        _seed_as_the_harness_does()
        try:
            return manager.load(list(names))
        except Exception as error:  # from a task's file, its code, or the download of its data
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
            raise UsageError(f"lm_eval cannot load {', '.join(names)}. Check the task and its data. {cause}") from error


@functools.cache
def _manager(include_path: str | None, with_built_in: bool) -> Any:
    """Listing the harness's own tasks takes seconds, and each stage of a run asks again."""
    return TaskManager(include_path=include_path, include_defaults=with_built_in)


class Harness:
    """Every rank builds all requests and computes all scores. Only the model's work is shared."""

    def __init__(
        self, model: Any, loaded: Any, num_fewshot: int | None, limit: float | None, apply_chat_template: bool
    ) -> None:
        self._model, self._loaded, self._limit, self._is_chat = model, loaded, limit, apply_chat_template
        if apply_chat_template and not model.tokenizer.chat_template:
            raise UsageError('lm_eval: the tokenizer has no chat template. Leave "apply_chat_template" out.')
        for name, task in loaded["tasks"].items():
            _check_can_run(name, task, model)
            own = task.get_config("num_fewshot")  # a task that says 0 has no examples to give
            task.set_config(key="num_fewshot", value=(own or 0) if num_fewshot is None or own == 0 else num_fewshot)

    def scores(self, share: Callable[..., list[Any]], is_trial: bool) -> dict[str, float]:
        """By "task/metric"."""
        _seed_as_the_harness_does()
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        with _logging_from(logging.WARNING), _without_progress_bars():
            results = evaluate(
                lm=_SharedModel(self._model, share),
                task_dict=self._loaded,
                limit=_TRIAL if is_trial else self._limit,
                bootstrap_iters=0,
                log_samples=False,
                apply_chat_template=self._is_chat,
                fewshot_as_multiturn=True,
            )
        return {
            f"{task}/{key.removesuffix(',none').replace(',', '/')}": float(value)
            for task, values in results["results"].items()
            for key, value in values.items()
            if "," in key and "_stderr," not in key and isinstance(value, Real)
        }


def _check_can_run(name: str, task: Any, model: Any) -> None:
    if getattr(task, "UNSAFE_CODE", False):
        reason = "runs code that the model writes. Score the exported model in a sandbox"
    elif getattr(task, "MULTIMODAL", False):
        reason = "has more than text. Score the exported model"
    elif task.OUTPUT_TYPE == "generate_until" and not model.model.is_huggingface:
        reason = "generates text, which needs a Hugging Face model. Take it out"
    else:
        return
    raise UsageError(f"lm_eval: the task {name} {reason}.")


class _SharedModel(LM):  # type: ignore[misc]
    """Cuts the requests into the same jobs on any number of processes, so that no answer depends on that."""

    def __init__(self, model: Any, share: Callable[..., list[Any]]) -> None:
        super().__init__()
        self._model, self._share = model, share

    def _answers(self, method: Callable[..., list[Any]], requests: list[Any], size: int) -> list[Any]:
        order = sorted(range(len(requests)), key=lambda number: -len(requests[number].args[0]))  # for less padding
        groups = [[requests[number] for number in order[start : start + size]] for start in range(0, len(order), size)]
        results = self._share([functools.partial(method, group) for group in groups])
        answers = dict(zip(order, (answer for result in results for answer in result), strict=True))
        _seed_as_the_harness_does()  # each rank has been seeded for jobs of its own
        return [answers[number] for number in range(len(requests))]

    def loglikelihood(self, requests: list[Any]) -> list[Any]:
        return self._answers(self._model.loglikelihood, requests, _BATCHES_IN_A_JOB * self._model.batch_size)

    def loglikelihood_rolling(self, requests: list[Any]) -> list[Any]:
        return self._answers(self._model.loglikelihood_rolling, requests, self._model.batch_size)

    def generate_until(self, requests: list[Any]) -> list[Any]:
        return self._answers(self._model.generate_until, requests, self._model.batch_size)

    def apply_chat_template(self, *args: Any, **kwargs: Any) -> Any:
        return self._model.apply_chat_template(*args, **kwargs)

    @property
    def tokenizer_name(self) -> Any:
        return self._model.tokenizer_name


def _seed_as_the_harness_does() -> None:
    """Some tasks shuffle their choices."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """Some have no switch, and every rank would draw them for each job."""
    with ExitStack() as stack:
        for module in ("api.model", "api.task", "models.huggingface"):
            stack.enter_context(patch(f"lm_eval.{module}.tqdm", lambda items=(), **_: tqdm(items, disable=True)))
        yield


@contextmanager
def _logging_from(level: int) -> Iterator[None]:
    logger = logging.getLogger("lm_eval")
    earlier = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(earlier)
