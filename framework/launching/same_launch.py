"""Whether every host was asked for the same run. Each has a command of its own, and often its own copy of the code."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from framework.config.overrides import parse_override
from framework.distributed.context import ProcessContext
from framework.errors import UsageError, abridge
from framework.launching.request import LaunchRequest
from framework.run_folder.earlier_run import asked_for
from framework.source.edits import copies_differ
from framework.source.imported import digests, edited, imported_sources
from framework.source.stored import EXTERNAL


class _Given(NamedTuple):
    """What one rank was started with."""

    flags: dict[str, Any]
    values: dict[str, bytes]  # of --set. Digests, because a value may be a secret.
    run: dict[str, Any]
    code: dict[str, str]


def check_hosts_agree(request: LaunchRequest, configs: Mapping[str, Any], context: ProcessContext) -> None:
    """A collective. The gradients of two different runs would be summed without a word."""
    imported = imported_sources(request.config.project)
    sources = {name: text for name, text in imported.items() if not name.startswith(f"{EXTERNAL}/")}
    flags = {f"--{name}": getattr(request, name) for name in ("trainer_mode", "pause_at", "checkpoint")}
    flags |= {"--config_file": request.config.names, "--resume_from": request.resume_from is not None}
    values = {
        key: hashlib.sha256(ascii(value).encode()).digest() for key, value in map(parse_override, request.overrides)
    }
    first, *others = context.all_gather_object(_Given(flags, values, asked_for(configs), digests(sources)))
    for rank, theirs in enumerate(others, start=1):
        differing = [name for name in flags if first.flags[name] != theirs.flags[name]]
        if first.run != theirs.run:  # otherwise they differ only in what may, such as where a host has its data
            differing += sorted({f"--set {key}" for key, _ in first.values.items() ^ theirs.values.items()})
        if differing:
            raise UsageError(
                f"Ranks 0 and {rank} were given different commands: {abridge(differing, 6)}. Give every host or pod "
                "the same."
            )
    if names := sorted({name for theirs in others for name in edited(first.code, theirs.code)}):
        texts = context.on_main(lambda: {name: sources[name] for name in names})
        changed = [name for name in names if name in sources and copies_differ(texts[name], sources[name])]
        for rank, files in enumerate(context.all_gather_object(changed)):  # waits for every rank's comparison
            if files:
                raise UsageError(
                    f"Ranks 0 and {rank} have different code: {abridge(files, 6)}. Give every host or pod the same "
                    "copy of the project. An image's tag, such as latest, may have moved since one of them fetched it."
                )
