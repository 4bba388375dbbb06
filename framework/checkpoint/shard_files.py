"""The sharded tensors of a checkpoint, in a folder of torch.distributed.checkpoint's format beside its main file.

The main file has an empty tensor on the meta device in the place of each, and under "shards" the folder's name, a
checksum of each of its files, and the key of each tensor there.
"""

import enum
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata as described
from torch.distributed.checkpoint import planner as planning
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from framework.checkpoint.seal import checksum_of
from framework.distributed.context import ProcessContext
from framework.errors import DamagedCheckpoint
from framework.nested import map_tensors
from framework.run_folder.checkpoints import SHARD_METADATA
from framework.shards import Rows, Sharding

_METADATA_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_METADATA_CLASSES = {
    *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
    *("TensorProperties", "_MEM_FORMAT_ENCODING", "_StorageInfo"),
}


def write_shards(shards: Mapping[str, Rows], folder: Path, ranks: ProcessContext) -> dict[str, str]:
    """Each rank writes a file, with its rows of each key. Returns the checksums of this rank's files. A collective."""
    try:
        writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)
        dcp.save({}, storage_writer=writer, planner=_SavePlanner(shards), process_group=ranks.host_group)
    except dcp.CheckpointException as error:  # which is no Exception
        raise error.failures[min(error.failures)][0] from None
    names = [path.name for path in folder.glob(f"__{ranks.rank}_*")] + ([SHARD_METADATA] if ranks.is_main else [])
    return {name: checksum_of(folder / name) for name in names}


def read_shards(content: dict[str, Any], file: Path, sharding: Sharding | None) -> dict[str, Any]:
    """The content with its sharded tensors filled in, whole or as this rank's rows. Each file is checked first."""
    record = content.pop("shards")
    shards, tensors = dict[str, Rows](), dict[str, torch.Tensor]()

    def make_room(tensor: torch.Tensor, path: str) -> None:
        if (key := record["keys"].get(path)) is not None and key not in shards:
            rows = sharding.rows(len(tensor)) if sharding else slice(0, len(tensor))
            values = torch.empty((rows.stop - rows.start, *tensor.shape[1:]), dtype=tensor.dtype)
            shards[key] = Rows(values, rows.start, tensor.shape)

    def fill_in(tensor: torch.Tensor, path: str) -> torch.Tensor:
        if (key := record["keys"].get(path)) is None:
            return tensor
        if key not in tensors:
            values, _, shape = shards.pop(key)
            tensors[key] = sharding.from_rows(values, shape) if sharding else values
        return tensors[key]

    map_tensors(content, make_room)
    reader = _CheckingReader(file.parent / Path(record["folder"]).name, record["files"])
    planner, metadata = _LoadPlanner(shards), reader.read_metadata()
    reader.set_up_storage_reader(metadata, True)
    reader.read_data(planner.plan_for(metadata), planner).wait()
    return map_tensors(content, fill_in)  # type: ignore[no-any-return]


def _chunk(rows: Rows) -> described.ChunkStorageMetadata:
    return described.ChunkStorageMetadata(torch.Size([rows.start] + [0] * (len(rows.shape) - 1)), rows.values.shape)


class _SavePlanner(dcp.DefaultSavePlanner):
    """Writes rows from the host, without a device mesh. Where ranks have the same rows, torch has one write them."""

    def __init__(self, shards: Mapping[str, Rows]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> dcp.SavePlan:
        items = [
            planning.WriteItem(
                described.MetadataIndex(key, _chunk(rows).offsets),
                planning.WriteItemType.SHARD,
                tensor_data=planning.TensorWriteData(
                    _chunk(rows), described.TensorProperties(rows.values.dtype), rows.shape
                ),
            )
            for key, rows in self._shards.items()
            if len(rows.values)
        ]
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: planning.WriteItem) -> torch.Tensor:
        return self._shards[write_item.index.fqn].values


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads this rank's rows of each tensor, from whichever files hold them."""

    def __init__(self, shards: Mapping[str, Rows]) -> None:
        super().__init__()
        self._shards = shards

    def plan_for(self, metadata: Any) -> dcp.LoadPlan:
        items = [
            item
            for key, rows in self._shards.items()
            if len(rows.values)
            for item in create_read_items_for_chunk_list(key, metadata.state_dict_metadata[key], [_chunk(rows)])
        ]
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: described.MetadataIndex) -> torch.Tensor:
        return self._shards[index.fqn].values


class _CheckingReader(dcp.FileSystemReader):
    """Compares each file with its checksum before it reads from it."""

    def __init__(self, folder: Path, checksums: Mapping[str, str]) -> None:
        super().__init__(folder)
        self._folder, self._checksums = folder, checksums

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        with self._checked(SHARD_METADATA).open("rb") as file:
            return _MetadataUnpickler(file).load()

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Any:
        for name in sorted({self.storage_data[item.storage_index].relative_path for item in plan.items}):
            self._checked(name)
        return super().read_data(plan, planner)

    def _checked(self, name: str) -> Path:
        if not (path := self._folder / name).is_file():
            raise DamagedCheckpoint(f"{path} is missing. It is part of the checkpoint, and may lie on another host")
        if checksum_of(path) != self._checksums.get(name):
            raise DamagedCheckpoint(f"{path} is damaged: its checksum does not match")
        return path


class _MetadataUnpickler(pickle.Unpickler):
    """Opens the shards' metadata without running code, where torch would unpickle anything."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):
            return _ignored
        if (module, name) == ("builtins", "getattr"):  # how early releases of Python 3.11 pickle an enum's member
            return _enum_member
        is_inert = (
            (module in _METADATA_MODULES and name in _METADATA_CLASSES)
            or (module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)))
            or (module, name) == ("torch.serialization", "_get_layout")
        )
        if not is_inert:
            raise DamagedCheckpoint(f"The checkpoint's {SHARD_METADATA} holds a {module}.{name}, which could run code")
        return super().find_class(module, name)


def _enum_member(kind: Any, name: str) -> Any:
    if not (isinstance(kind, enum.EnumMeta) and name in kind.__members__):
        raise DamagedCheckpoint(f"The checkpoint's {SHARD_METADATA} holds a builtins.getattr, which could run code")
    return kind[name]


def _ignored(*arguments: Any) -> None:
    """The folder that it was first saved in."""
