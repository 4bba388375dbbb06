"""Saving a sharded state in the background: every rank writes its own rows, and the main file comes last."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeVar

import torch

from framework.checkpoint.snapshot import Snapshot
from framework.checkpoint.store import CheckpointStore
from framework.checkpoint.writing import CheckpointWriter
from framework.distributed.context import ProcessContext
from framework.errors import RunFailure
from framework.nested import map_tensors
from framework.run_folder.checkpoints import CheckpointRef
from framework.run_folder.retention import Saved

T = TypeVar("T")


class ShardedWriter(CheckpointWriter):
    """Saves this rank's part of a sharded checkpoint. Every rank has one, and all start the same saves."""

    def __init__(
        self,
        store: CheckpointStore,
        keep: int | None,
        check: Callable[[Any], None],
        context: ProcessContext,
        owns_folder: bool,
    ) -> None:
        """One rank is the owner of each folder: rank 0, and one on each host that does not see rank 0's."""
        super().__init__(store, keep, check)
        self._ranks, self._owns_folder = _for_saving(context), owns_folder

    def _write(self, state: Any, checkpoint: CheckpointRef, saved: Saved) -> None:
        super()._write(state, checkpoint, saved)
        self._snapshot = Snapshot()  # where a model needs sharding, its buffers' memory is worth more than their reuse

    def _save(self, state: Any, saved: Saved) -> None:
        self._on_all(lambda: self._check(state))
        while True:
            file = self._store.ref(saved.name).file
            try:
                return self._save_shards(state, saved)
            except OSError:
                if not any(self._on_all(lambda file=file: self._store.ref(saved.name).file != file)):  # type: ignore[misc]
                    raise  # or else the run's folder was renamed meanwhile

    def _save_shards(self, state: Any, saved: Saved) -> None:
        from framework.checkpoint.shard_files import write_shards

        store, shards, keys = self._store, self._snapshot.shards, self._snapshot.keys

        def without_values(tensor: torch.Tensor, path: str) -> torch.Tensor:
            return torch.empty(shards[keys[path]].shape, dtype=tensor.dtype, device="meta") if path in keys else tensor

        with ExitStack() as stack:
            self._on_owners(lambda: stack.enter_context(store.draft()))
            folder = self._on_all(lambda: store.free_shard_folder(saved.name))[0]
            by_rank = self._on_all(lambda: write_shards(shards, store.draft_path / folder, self._ranks))
            record = {
                "folder": folder,
                "files": dict(pair for files in by_rank for pair in files.items()),
                "keys": keys,
            }
            content = map_tensors(state, without_values) | {"shards": record}
            self._on_owners(lambda: store.complete(saved.name, content, self._journal))
        if self._keep or saved.backups:
            self._on_owners(lambda: store.prune(self._keep, saved))

    def _on_owners(self, action: Callable[[], object]) -> None:
        self._on_all(lambda: self._owns_folder and bool(action()))

    def _on_all(self, action: Callable[[], T]) -> list[T]:
        """Waits for every rank's result. If one fails, all raise its error, and so stay in step."""
        try:
            mine: tuple[Any, Exception | None] = action(), None
        except Exception as error:
            cause = error.__context__ if isinstance(error.__context__, OSError) else error  # torch.save wraps it
            mine = None, cause if isinstance(cause, OSError | RunFailure) else RuntimeError(repr(cause))
        results, errors = zip(*self._ranks.all_gather_object(mine), strict=True)
        for first in filter(None, errors):
            raise first
        return list(results)


@functools.cache
def _for_saving(context: ProcessContext) -> ProcessContext:
    """With a group of its own, because its collectives run beside those of training."""
    return replace(context, host_group=context.new_host_group())
