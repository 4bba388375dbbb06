"""torch's losses take the predictions first, and scikit-learn's metrics the targets. A function's names tell which."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from torch import nn

# How much a name sounds like predictions. The first match counts, as in `predicted_labels` and `true_output`.
_SIGNS = {
    r"pred|hat$|forecast|estimat": 2,
    r"true|truth|target|actual|label|observed|expected|gold|reference|(^|_)(gt|obs|real|ref|tgt)s?($|_)": -1,
    r"output|logit|(^|_)out$": 1,
}


def predictions_first(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function itself, unless its first two parameters are named like `(y_true, y_pred)` or `(y, y_hat)`."""
    try:
        first, second, *_ = inspect.signature(
            function.forward if isinstance(function, nn.Module) else function
        ).parameters
    except ValueError:  # it takes *args, or is one of torch's own, which have no signature
        return function
    if _sign(first) >= _sign(second):
        return function
    return lambda predictions, targets: function(targets, predictions)


def _sign(name: str) -> int:
    return next((sign for pattern, sign in _SIGNS.items() if re.search(pattern, name.lower())), 0)
