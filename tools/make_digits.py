"""Writes trainers/data/digits.h5 from scikit-learn's copy of the handwritten digits (Alpaydin and Kaynak, UCI)."""

from pathlib import Path

import h5py
import numpy as np
from sklearn.datasets import load_digits

if __name__ == "__main__":
    digits = load_digits()
    order = np.random.RandomState(0).permutation(len(digits.target))
    with h5py.File(Path(__file__).parents[1] / "trainers/data/digits.h5", "w") as file:
        file.attrs["source"] = (
            "Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak. UCI Machine Learning Repository, "
            "CC BY 4.0. Shuffled, split, and scaled from 0..16 to 0..1."
        )
        for split, rows in zip(("train", "val", "test"), np.split(order, [1197, 1497]), strict=True):
            images = (digits.images[rows, None] / 16).astype(np.float16)  # sixteenths are exact in half precision
            file.create_dataset(f"{split}/images", data=images, compression="gzip", shuffle=True, chunks=images.shape)
            file.create_dataset(f"{split}/labels", data=digits.target[rows].astype(np.uint8))
