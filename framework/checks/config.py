"""Refusing a config that asks for something which the run would not do. A stored run goes on with what it has had."""

from collections.abc import Iterable

from framework.config.unread_keys import KeyPath, refuse_unread_keys
from framework.config.users_code import mentions_in_reach
from framework.engine.run import Run
from framework.optim.step_counts import refuse_unclear_lengths


def check_config(run: Run, added: Iterable[KeyPath] = ()) -> None:
    """Once the checkpoint has been loaded. `added` are the keys that --set has added to the config."""
    trainer, settings = run.trainer, run.settings
    config, stored = run.provenance.config, run.provenance.saved_config
    owners, values = [trainer, *run.callbacks.by_key.values()], [dict(settings), dict(settings.data)]
    refuse_unread_keys(
        type(trainer), config, added, stored, lambda: mentions_in_reach(owners, values), only_added=not settings.trains
    )
    if settings.trains and type(trainer).build_scheduler.__module__ == "framework.trainer":
        refuse_unclear_lengths(config.get("optim") or {}, stored.get("optim") or {})
