"""Refusing a fork's value that would reach no stage with steps left, before any step is trained again."""

from framework.config.overrides import apply_overrides, parse_override
from framework.config.plain import for_the_record
from framework.config.stages import refuse_overruled, stage_configs
from framework.errors import UsageError
from framework.run_folder.json_files import Row
from framework.state.stage import Stage


def refuse_values_without_effect(config: Row, ended: int, overrides: list[str]) -> None:
    """As the fork's own launch would. `ended` counts the stages that have ended at the fork."""
    changed = for_the_record(apply_overrides(config, overrides))
    after = stage_configs(changed)
    before = [{"config": stage} for stage in stage_configs(config)[: min(ended, len(after) - 1)]]
    refuse_overruled(changed, [parse_override(text)[0] for text in overrides])
    try:
        Stage(before, after).refuse_changes_to_past({}, has_ended=False)
    except UsageError as error:
        raise UsageError(str(error).replace("go back with --resume_from", "fork at an earlier iteration")) from None
