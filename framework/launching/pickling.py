"""Functions for another process. Lambdas, and what a notebook or a script defines, travel by value."""

import importlib
import io
import sys
from typing import Any

from framework.errors import import_extra


def pickle_by_value(value: object, needed_for: str) -> bytes:
    class Pickler(import_extra("cloudpickle", "cloudpickle", needed_for).CloudPickler):  # type: ignore[misc]
        """cloudpickle's, with every imported module sent by name."""

        def reducer_override(self, item: Any) -> Any:
            """cloudpickle misses modules of a class of their own, such as `torch.backends.cudnn`."""
            if isinstance(item, type(sys)) and type(item) is not type(sys) and sys.modules.get(item.__name__) is item:
                return importlib.import_module, (item.__name__,)
            return super().reducer_override(item)

    Pickler(content := io.BytesIO()).dump(value)
    return content.getvalue()
