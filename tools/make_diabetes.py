"""Writes trainers/data/diabetes/ from scikit-learn's copy of the data of Efron, Hastie, Johnstone and Tibshirani."""

from pathlib import Path

import numpy as np
from sklearn.datasets import load_diabetes

TRAINED = 342  # of the 442 patients

if __name__ == "__main__":
    diabetes = load_diabetes(scaled=False)
    train, val = np.split(np.random.RandomState(0).permutation(len(diabetes.target)), [TRAINED])
    inputs = (diabetes.data - diabetes.data[train].mean(0)) / diabetes.data[train].std(0)
    (folder := Path(__file__).parents[1] / "trainers/data/diabetes").mkdir(exist_ok=True)
    header, formats = ",".join([*diabetes.feature_names, "progression"]), ["%.3f"] * inputs.shape[1] + ["%d"]
    for split, rows in (("train", train), ("val", val)):
        table = np.c_[inputs[rows], diabetes.target[rows]]
        np.savetxt(folder / f"{split}.csv", table, formats, delimiter=",", header=header, comments="")
