"""Refusing a config that asks for something which the run would not do. A stored run goes on with what it has had."""

from collections.abc import Iterable

from framework.callbacks.runner import CallbackRunner
from framework.config.unread_keys import KeyPath, refuse_unread_keys
from framework.config.users_code import mentions_in_reach
from framework.optim.step_counts import refuse_unclear_lengths
from framework.state.provenance import Provenance
from framework.trainer_protocol import TrainerProtocol


def check_config(
    trainer: TrainerProtocol, callbacks: CallbackRunner, provenance: Provenance, added: Iterable[KeyPath] = ()
) -> None:
    """Once the checkpoint has been loaded. `added` are the keys that --set has added to the config."""
    settings, config, stored = trainer.settings, provenance.config, provenance.saved_config
    owners, values = [trainer, *callbacks.by_key.values()], [dict(settings), dict(settings.data)]
    added = [*added, *(provenance.stage.added_keys if settings.trains else ())]
    refuse_unread_keys(
        type(trainer), config, added, stored, lambda: mentions_in_reach(owners, values), only_added=not settings.trains
    )
    if settings.trains and type(trainer).build_scheduler.__module__ == "framework.trainer":
        refuse_unclear_lengths(config.get("optim") or {}, stored.get("optim") or {})
