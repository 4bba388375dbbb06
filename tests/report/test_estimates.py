"""The confidence interval of a difference between two methods."""

import numpy as np
import pytest

from framework.report.estimates import paired_difference

pytest.importorskip("scipy")


def cross_validate(rng, folds, seeds, luck):
    """Ridge regression and a cruder rule, on a new dataset. A seed disturbs the first alike in every fold."""
    x = rng.normal(size=(120, 8))
    y = np.sign(x @ np.linspace(1, 0, 8) + 1.5 * rng.normal(size=120))
    noise, ridge, crude = luck * rng.normal(size=(seeds, 8)), {}, {}
    for fold in range(folds):
        held = np.arange(120) % folds == fold
        product = x[~held].T @ y[~held]
        weights = np.linalg.solve(x[~held].T @ x[~held] + np.eye(8), product)
        for seed in range(seeds):
            ridge[seed, fold] = float(np.mean(np.sign(x[held] @ (weights + noise[seed])) == y[held]))
            crude[seed, fold] = float(np.mean(np.sign(x[held, :3] @ product[:3]) == y[held]))
    return ridge, crude


@pytest.mark.parametrize(("folds", "seeds", "luck"), [(3, 3, 0), (3, 3, 0.05), (5, 1, 0), (10, 5, 0.4)])
def test_the_interval_covers_the_mean_over_new_datasets(folds, seeds, luck):
    rng = np.random.default_rng(0)
    found = [paired_difference(*cross_validate(rng, folds, seeds, luck), folds) for _ in range(300)]
    means, margins = np.array([(one.mean, one.margin) for one in found]).T
    assert np.mean(abs(means - means.mean()) <= margins) >= 0.95
    assert np.median(margins) < 3 * 1.96 * means.std()  # and is not so wide as to say nothing


def test_one_fold_gives_no_interval_however_many_seeds():
    scores = {(seed, 0): seed / 10 for seed in range(5)}
    assert paired_difference(scores, dict.fromkeys(scores, 0.0), 3).margin is None
