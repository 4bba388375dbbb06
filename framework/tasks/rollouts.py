"""Answering prompts and scoring the answers: all of `grpo` that is not its loss."""

from collections import Counter
from collections.abc import Mapping, Sequence, Sized
from types import SimpleNamespace
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from framework.config.settings import Count, Positive, Section
from framework.data.datasets.chat import Chat
from framework.data.datasets.origins import file_of
from framework.data.datasets.preferences import Preferences
from framework.data.datasets.prompts import Prompts
from framework.data.datasets.tokenized_rows import NO_TARGET
from framework.engine.step import Step
from framework.errors import UsageError
from framework.huggingface.chat_template import stop_ids
from framework.huggingface.generating import continuations, texts_of
from framework.huggingface.kinds import base_of
from framework.seeding import derive_key, generators_kept, seed_generators
from framework.tasks.causal_checks import check_rows_fit, datasets_of, ignores_padding, longest_input
from framework.tasks.language_model import checked_rows
from framework.tasks.policy import PolicyTrainer
from framework.tasks.predicting import files_of_batch
from framework.tasks.rewards import Group, Rewards, Scores, build_rewards
from framework.tasks.sampling import Sampling, sample_answers
from framework.tasks.token_batches import TokenSample

_SHOWN = 4  # prompts, with their answers
_OWN_METRICS = ("loss", "reward", "reward_std", "tied", "length", "cut_off", "entropy", "clipped", "kl")
Finite = Annotated[float, Field(allow_inf_nan=False)]


class RolloutSettings(Section):
    rewards: Any
    """The functions that score the answers: one, a list, or a dict by name. Each may be an entry."""
    reward_weights: list[Finite] | dict[str, Finite] | None = None
    """A weight for each, as a list or by name. An answer's reward is the weighted sum. By default each has 1."""
    generations: Annotated[Count, Field(gt=1)] = 8
    """The number of answers to each prompt."""
    eval_generations: Count | None = None
    """The same in an evaluation. By default it is `generations`."""
    max_new_tokens: Count = 512
    """An answer is cut off at this length."""
    cut_off: Literal["keep", "mask"] = "keep"
    """With `"mask"`, the loss leaves out the tokens of an answer that was cut off. Its reward still counts."""
    temperature: Positive = 1.0
    """The logits are divided by this, in sampling and in the loss."""
    top_k: Count | None = None
    """Sample only among this many of the likeliest tokens."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Sample only among the likeliest tokens that together have this probability."""


class PromptBatch(NamedTuple):
    """A micro-batch."""

    ids: list[list[int]]
    rows: list[Mapping[str, Any]]
    seeds: Sequence[int] = ()


class Answers(NamedTuple):
    ids: list[list[int]]  # those to one prompt are next to each other
    rewards: Tensor  # with a row for each prompt. It is NaN if no function applies to that.


class RolloutTrainer(PolicyTrainer):
    """To sample with another engine, override `generate`."""

    def __init__(self, configs: Mapping[str, Any], options: RolloutSettings) -> None:
        self._options = options
        super().__init__(configs)
        with generators_kept(self.device):  # a class among them may draw the weights of a model
            seed_generators(derive_key(self.settings.seed, "build", "rewards"), self.device)
            self.reward_functions = build_rewards(options.rewards)  # as an attribute, their state is saved
        self._rewards = Rewards(self.reward_functions, options.reward_weights)
        parts = datasets_of(self)
        if any(isinstance(part, Preferences | Chat) for part in parts):
            raise UsageError('The task grpo needs rows with their columns. Give the datasets the name "prompts".')
        self._columns = tuple(name for part in parts if isinstance(part, Prompts) for name in part.columns)
        if self.tokenizer is None:
            raise UsageError('The rewards need the answers as text. Give the dataset or the model a "tokenizer".')
        stops = stop_ids(self.tokenizer, getattr(base_of(self.model), "generation_config", None))
        self.sampling = Sampling(options.max_new_tokens, stops, options.temperature, options.top_k, options.top_p)
        self._may_pad = ignores_padding(self, self.model)
        self._check_room(longest_input(self) or 0)

    def _check_room(self, prompt_length: int) -> None:
        most = self._options.max_new_tokens
        try:
            check_rows_fit(self.model, prompt_length + most - 1)
        except UsageError as error:
            raise UsageError(
                f"A prompt of {prompt_length} tokens leaves no room for grpo.max_new_tokens, which is {most}. {error}"
            ) from None

    def generate(self, prompts: list[list[int]], seeds: list[int]) -> list[list[int]]:
        """Return the tokens of one answer for each prompt, as `self.sampling` says, with the token that ends it.

        An answer should follow from the present weights, its prompt and its seed alone.
        """
        return sample_answers(self.model, prompts, seeds, self.sampling, self.device, self._may_pad)

    def collate(self, samples: list[Any]) -> Any:
        ids = list(map(self.prompt_ids, samples))
        self._check_room(max(map(len, ids)))
        return PromptBatch(ids, samples)

    def with_seeds(self, step: Step) -> list[PromptBatch]:
        """Return this rank's micro-batches, with a seed for each prompt that does not depend on how the step is cut."""
        batches, seen = step.batches, Counter[int]()

        def seed_of(prompt_key: int) -> int:
            seen[prompt_key] += 1  # a prompt that comes twice in a step gets other answers
            return derive_key(self.settings.seed, "answers", self.num_iterations, prompt_key, seen[prompt_key])

        keys = step.gather([[derive_key(0, *ids) for ids in batch.ids] for batch in batches])
        seeds = [list(map(seed_of, of_batch)) for of_batch in keys]
        return [batch._replace(seeds=seeds[number]) for batch, number in zip(batches, step.numbers, strict=True)]

    def answer(self, batch: PromptBatch, count: int) -> Answers:
        """Sample so many answers to each prompt, score them, and log what there is to know of them."""
        prompts = [ids for ids in batch.ids for _ in range(count)]
        seeds = [derive_key(seed, number) >> 1 for seed in batch.seeds for number in range(count)]
        ids = [list(map(int, answer)) for answer in self.generate(prompts, seeds)]
        if len(ids) != len(prompts) or not all(ids):
            raise UsageError(f"generate should return {len(prompts)} lists of token ids, none of them empty.")
        groups = self._groups(batch, ids)
        scores = self._score(groups)
        self._log_rewards(scores)
        self.log("length", torch.tensor(list(map(len, ids))))
        self.log("cut_off", torch.tensor(list(map(self.is_cut_off, ids))))
        return Answers(ids, scores.total)

    def is_cut_off(self, answer: list[int]) -> bool:
        return answer[-1] not in self.sampling.stop_ids

    def rows_of(self, batch: PromptBatch, answers: Answers) -> tuple[Tensor, Tensor]:
        """Return the inputs and the targets of each prompt with each of its answers, on the device."""
        count, samples = answers.rewards.shape[1], []
        for number, answer in enumerate(answers.ids):
            ids = torch.tensor(batch.ids[number // count] + answer)
            labels = torch.full_like(ids, NO_TARGET)
            if not (self._options.cut_off == "mask" and self.is_cut_off(answer)):
                labels[-len(answer) :] = ids[-len(answer) :]
            samples.append(TokenSample(ids, labels, None))
        inputs, targets = checked_rows(self, samples)
        return inputs.to(self.device), targets.to(self.device)

    def _groups(self, batch: PromptBatch, ids: list[list[int]]) -> list[Group]:
        count, texts = len(ids) // len(batch.ids), texts_of(ids, self.tokenizer)
        parts = (slice(start, start + count) for start in range(0, len(ids), count))
        return [
            Group(dict.fromkeys(self._columns) | dict(row), self._origin(place, row), texts[part], ids[part])
            for place, (row, part) in enumerate(zip(batch.rows, parts, strict=True))
        ]

    def _origin(self, place: int, row: Mapping[str, Any]) -> str:
        if (indices := self.batch_indices) is None:
            return f"the row with the prompt {str(row.get('prompt'))[:80]!r}"
        dataset = self.train_data if self.split is None else self.predicted_dataset() or self.eval_data[self.split]
        sample = f"sample {indices[place]} of {self.split or 'the training set'}"
        return f"{file} ({sample})" if (file := file_of(dataset, indices[place])) else sample

    def _score(self, groups: list[Group]) -> Scores:
        """With the three arguments that TRL gives beside the data."""
        columns, metrics = [dict[str, Sequence[Any]]() for _ in groups], dict[str, list[float]]()
        state = SimpleNamespace(global_step=self.num_iterations, max_steps=None, epoch=None)
        if self.settings.trains:
            state.max_steps = self.total_iterations
            state.epoch = self.num_samples / len(self.train_data) if isinstance(self.train_data, Sized) else None

        def log_metric(name: str, value: float) -> None:
            if name.partition("/")[0] in _OWN_METRICS:
                raise UsageError(f"log_metric cannot take {name!r}, which the task logs itself. Choose another name.")
            metrics.setdefault(name, []).append(float(value))

        def extras(number: int) -> dict[str, Any]:
            return {"trainer_state": state, "log_metric": log_metric, "log_extra": columns[number].__setitem__}

        scores = self._rewards.score(groups, extras)
        if self.predicted_dataset() is None:
            for name, values in metrics.items():
                self.log(name, torch.tensor(values))
            self.log_text("answers", _table(groups[:_SHOWN], scores, columns))
        return scores

    def _log_rewards(self, scores: Scores) -> None:
        self.log("reward", _mean_of_known(scores.total))
        for name, values in scores.by_function.items():
            self.log(f"reward/{name}", _mean_of_known(values))
        if scores.total.shape[1] > 1:
            self.log("reward_std", _mean_of_known(scores.total.std(1)))
            self.log("tied", ~(scores.total.amax(1) > scores.total.amin(1)))

    def eval_step(self, batch: PromptBatch) -> dict[str, Any]:
        """Each evaluation has the same seeds. Its loss is the negative reward, so the highest reward is the best."""
        seeds = [derive_key(self.settings.seed, "answers", str(self.split), number) for number in self.sample_numbers()]
        answers = self.answer(batch._replace(seeds=seeds), self._options.eval_generations or self._options.generations)
        return {"loss": _mean_of_known(-answers.rewards)}

    def derive_metrics(self, metrics: dict[str, float]) -> dict[str, float]:
        return {}

    def predict_step(self, batch: PromptBatch) -> dict[str, Any]:
        """One answer, by `eval.generate`. Those of an evaluation split have their rewards too."""
        options = {"max_new_tokens": self._options.max_new_tokens, **self.settings.eval.generate}
        prompts = [torch.tensor(ids, device=self.device) for ids in batch.ids]
        ids = continuations(self.model, prompts, options, self.tokenizer, None, with_stop=True)
        values: dict[str, Any] = files_of_batch(self) | {"text": texts_of(ids, self.tokenizer)}
        if self.settings.data.predicted_splits:  # which need not have the rewards' columns
            return values
        scores = self._score(self._groups(batch, ids))
        return values | {"reward": scores.total[:, 0]} | {f"reward/{k}": v[:, 0] for k, v in scores.by_function.items()}


def _mean_of_known(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.nansum(), (~values.isnan()).sum()


def _table(groups: Sequence[Group], scores: Scores, columns: Sequence[Mapping[str, Sequence[Any]]]) -> list[Any]:
    rewards = {"reward": scores.total} | (scores.by_function if len(scores.by_function) > 1 else {})
    names = list(dict.fromkeys(name for of_group in columns for name in of_group))
    return [
        {"row": group.origin, "prompt": _as_text(group.row.get("prompt", "")), "answer": text}
        | {name: values[number, place].item() for name, values in rewards.items()}
        | {name: _cell(columns[number].get(name, ()), place) for name in names}
        for number, group in enumerate(groups)
        for place, text in enumerate(group.texts)
    ]


def _cell(values: Sequence[Any], place: int) -> str:
    return str(values[place]) if place < len(values) else ""


def _as_text(prompt: Any) -> str:
    if isinstance(prompt, str):
        return prompt
    return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)
