"""Keeps a stream of Hugging Face's `datasets` on the thread that reads it.

`interleave_datasets`, and `shuffle` over several files, fetch from each source on a thread pool. A `map` before them
would then race for the global generators, which are seeded for each sample.
"""

import concurrent.futures
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any


class _SourcesInTurn(concurrent.futures.ThreadPoolExecutor):
    """Fetches from a source at once, on the caller's thread. Other work, such as decoding images, stays on threads."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[Any]:
        if not getattr(function, "__qualname__", "").startswith("CyclingMultiSourcesExamplesIterable."):
            return super().submit(function, *args, **kwargs)
        future = concurrent.futures.Future[Any]()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:  # as from a thread, it is raised only once that sample is asked for
            future.set_exception(error)
        return future


@contextmanager
def sources_in_turn() -> Iterator[None]:
    """For any stream that starts within it, even one inside the user's own dataset. The order stays the same.

    `datasets` has no option for this, and builds its interleaving steps anew while it reads. So its module is lent
    another pool, which a stream keeps once it has started. Older releases have no such threads.
    """
    module = sys.modules.get("datasets.iterable_dataset")
    if module is None or vars(module).get("concurrent") is not concurrent:
        yield
        return
    names = {name: getattr(concurrent.futures, name) for name in concurrent.futures.__all__}
    futures = SimpleNamespace(**names | {"ThreadPoolExecutor": _SourcesInTurn})
    vars(module)["concurrent"] = SimpleNamespace(futures=futures)
    try:
        yield
    finally:
        vars(module)["concurrent"] = concurrent
