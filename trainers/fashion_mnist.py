"""Fashion-MNIST (Zalando Research, MIT licence), from its four IDX files."""

from pathlib import Path
from typing import Any

from samerun import UsageError
from samerun.data.datasets.idx import idx_dataset

DEBIAN_COPY = Path("/usr/share/datasets/fashion-mnist")


def fashion_mnist(part: str, root: str | Path = DEBIAN_COPY, transform: Any = None) -> Any:
    """`part` is "train" (60,000 images) or "t10k" (10,000)."""
    inputs, targets = (_find(Path(root), f"{part}-{kind}-ubyte") for kind in ("images-idx3", "labels-idx1"))
    return idx_dataset(inputs, targets, transform)


def _find(root: Path, name: str) -> Path:
    for folder in (root, root / "FashionMNIST" / "raw"):  # the second is where torchvision puts them
        for file in (folder / name, folder / f"{name}.gz"):
            if file.is_file():
                return file
    raise UsageError(
        f"Fashion-MNIST's {name}.gz is not in {root}. On Debian or Ubuntu: apt-get install dataset-fashion-mnist. "
        "Or download the four files from https://github.com/zalandoresearch/fashion-mnist and pass "
        "--set data.root=FOLDER."
    )
