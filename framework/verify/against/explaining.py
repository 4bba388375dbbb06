"""Saying what a comparison has found."""

from collections.abc import Iterator, Sequence
from typing import Any

from framework.data.fingerprints import are_alike
from framework.errors import abridge
from framework.verify.against.comparing import RATES, Comparison, Pair
from framework.verify.against.record import OF_TRAINING, Record
from framework.verify.against.stretches import Stretch, describe_steps
from framework.verify.checks import Verdict

_WORDS = {
    "lr": "the learning rate",
    "lowest_lr": "the lowest learning rate",
    "loss": "the loss of the first micro-batch",
    "batch_loss": "the loss",
    "grad_norm": "the gradient's norm",
    "movement": "the distance that the weights have moved",
    "buffers": "the distance that the buffers have moved",
}
_SAMPLE_TOLERANCE = 1e-4


def describe_agreement(comparison: Comparison) -> Iterator[str]:
    outcome, stretch = comparison.outcome, comparison.today.stretch
    steps = {pair.iteration for pair in outcome.agreed if pair.name in OF_TRAINING}
    evaluations = {pair.iteration for pair in outcome.agreed if pair.name not in OF_TRAINING}
    parts = [_count(len(steps), "step")] if steps else []
    parts += [_count(len(evaluations - {0}), "evaluation")] if evaluations - {0} else []
    parts += ["the evaluation of a first batch"] if 0 in evaluations else []
    compared = " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
    if largest := max(pair.distance for pair in outcome.agreed):
        reasons = abridge(comparison.why_not_exact(stretch.end), 4)
        yield f"Compared {compared} up to rounding ({reasons}). The largest difference is {largest:.0e} of the value."
    else:
        yield f"Compared {compared}: the same bit for bit."
    if outcome.blurred_from is not None:
        yield f"From iteration {outcome.blurred_from} on, rounding had grown too large to compare every value."
    recorded = range(stretch.start if stretch.evaluates or not stretch.start else stretch.start + 1, stretch.end + 1)
    metrics = {name: None for at in recorded for name in comparison.record.evaluation_at(at)}
    if unchecked := [name for name in metrics if all(pair.name != name for pair in outcome.agreed)]:
        yield f"Not compared: {abridge(unchecked, 6)}."


def describe_difference(comparison: Comparison, pair: Pair, is_other_run: bool) -> Iterator[str]:
    """`is_other_run` says that the config has changed in a way that counts in any case."""
    sample = _differing_sample(comparison) if pair.name not in (*RATES, "movement", "buffers") else None
    if sample and pair.iteration == comparison.today.stretch.start + 1:
        yield f"First difference: in iteration {pair.iteration}, {sample}."
        yield f"So {_values(pair)}."
        yield "Likely cause: The data, its order or its augmentation."
    else:
        yield f"First difference: {_when(pair)}, {_values(pair)}."
        yield f"Likely cause: {_cause(comparison, pair)}"
    if reasons := comparison.why_not_exact(pair.iteration):
        yield f"Values were compared up to rounding ({abridge(reasons, 4)}), and this is more than rounding explains."
    elif comparison.may_be_rounding(pair) and not is_other_run:
        yield "Bits were compared, and this is as small as rounding. To let rounding pass, add --up_to_rounding."
    yield from _of_generators(comparison)
    if (version := comparison.today.stretch.launch.conditions.get("Samerun")) != comparison.today.facts.conditions.get(
        "Samerun"
    ):
        yield f"The run is from {f'Samerun {version}' if version else 'an earlier Samerun'}: see the changelog."


def out_of_reach(record: Record, stretches: Sequence[Stretch]) -> Iterator[Verdict]:
    """The parts of the run that none of these stretches comes to."""
    covered, last = max(stretch.end for stretch in stretches), max(record.steps)
    if all(stretch.start for stretch in stretches):
        yield Verdict("The first steps", "skipped", ("The run has no record of them.",))
    for number, end in enumerate(record.stage_ends, start=1):
        if end < last and not any(stretch.start <= end < stretch.end for stretch in stretches):
            advice = way_to_reach(record, min(at for at in record.steps if at > end))
            why = f"There is no checkpoint at iteration {end} to start from."
            yield Verdict(f"The first steps of stage {number}", "skipped", (" ".join([why, *advice]),))
    if covered < last and not any(stretch.checkpoint for stretch in stretches):
        evaluations = [at for at in record.within_reach(0) if at > covered and record.evaluation_at(at)]
        advice = [f"--steps {at} trains on to the next recorded evaluation." for at in evaluations[:1]]
        details = ["There is no checkpoint to start from.", *(advice or way_to_reach(record, last))]
        yield Verdict(describe_steps(covered + 1, last), "skipped", (" ".join(details),))


def way_to_reach(record: Record, iteration: int) -> list[str]:
    is_possible = record.launch_of(1) is not None and iteration in record.within_reach(0)
    return [f"--steps {iteration} trains there from the start."] if is_possible else []


def _when(pair: Pair) -> str:
    if pair.iteration == 0:
        return "in the evaluation of a first batch, before any step"
    return f"in {'iteration' if pair.name in OF_TRAINING else 'the evaluation after iteration'} {pair.iteration}"


def _values(pair: Pair) -> str:
    digits = next((n for n in range(6, 17) if _number(pair.now, n) != _number(pair.then, n)), 17)
    return f"{_WORDS.get(pair.name, pair.name)} is {_number(pair.now, digits)}, and was {_number(pair.then, digits)}"


def _number(value: float | None, digits: int) -> str:
    return "not finite" if value is None else f"{value:.{digits}g}"


def _cause(comparison: Comparison, pair: Pair) -> str:
    stretch, agreed = comparison.today.stretch, comparison.outcome.agreed
    has_same_loss = any(other.iteration == pair.iteration and "loss" in other.name for other in agreed)
    if pair.name in RATES:
        return "The schedule, the parameter groups, or the length of the run."
    if pair.name == "movement":
        return "The update: the optimizer, the clipping, or code that changes the weights."
    if pair.name == "buffers":
        return "Running statistics, such as BatchNorm's momentum, or other code that writes to a buffer."
    if pair.name not in OF_TRAINING:
        trains_alike = any(other.name in OF_TRAINING for other in agreed)
        return f"The code or the data of the evaluation{'' if trains_alike else ', or the model'}."
    if pair.name == "grad_norm" and has_same_loss and comparison.may_be_rounding(pair):
        return "Another order of a sum: in the backward pass, or of the parameters, as after moving a module's line."
    if pair.name == "grad_norm" and has_same_loss and pair.iteration == stretch.start + 1:
        return "The backward pass, or which parameters train."
    if pair.iteration == stretch.start + 1:
        return (
            "The model, its first weights, the loss or the data."
            if stretch.start == 0
            else "The model, the loss or the data."
        )
    if not any(other.name in OF_TRAINING for other in agreed):
        return "Anything in the steps up to this one, which is the first on record."
    return "The update, the data of this step, or code that acts after a step or depends on its number."


def _differing_sample(comparison: Comparison) -> str | None:
    """This only explains another difference. A sample with other fields may well give the same loss."""
    then, now = comparison.first_batch, comparison.today.header
    if then is None:
        return None
    for place, (old, new) in enumerate(zip(then.indices, now["indices"], strict=False)):
        if old != new:
            return f"sample {place} has the dataset index {new}, and had {old}"
    for name, fingerprint in then.samples.items():
        leaves: list[list[Any]] = list(map(list, fingerprint))
        if name in now["samples"] and not are_alike(leaves, now["samples"][name], _SAMPLE_TOLERANCE, arrays_only=False):
            if not name.isdecimal():
                return "the first micro-batch is not what it was"
            which = f"the sample at dataset index {now['indices'][int(name)]}" if now["indices"] else f"sample {name}"
            return f"{which} is not what it was"
    return None


def _of_generators(comparison: Comparison) -> Iterator[str]:
    first, now = comparison.record.first_batches.get(1), comparison.today.header.get("generators", [])
    gone = [name for name in (first and first.generators) or () if name not in now]
    if gone and now:
        yield f"A generator is seeded by its name, so a new name gives other numbers. Gone: {abridge(gone, 4)}."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' if number > 1 else ''}"
