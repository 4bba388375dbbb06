"""The sections of a report for the studies and populations that its runs belong to."""

import logging
from collections.abc import Sequence

from framework.errors import UsageError
from framework.report.charts import Figure
from framework.report.runs import Run
from framework.search.pbt.charts import population_figures
from framework.search.pbt.folder import PopulationFolder
from framework.search.results.charts import study_figures
from framework.search.storage.folder import StudyFolder

logger = logging.getLogger(__name__)


def sections(runs: Sequence[Run]) -> dict[str, list[Figure]]:
    found: dict[str, list[Figure]] = {}
    for path in dict.fromkeys(run.folder.path.parent for run in runs):
        name = "/".join(path.parts[-4:])
        try:
            if record := StudyFolder(path).read():
                title = f"Study {name} ({record['group']})" if record.get("group") else f"Study {name}"
                found[title] = study_figures(record)
            elif history := PopulationFolder(path).read_history():
                found[f"Population {name}"] = population_figures(history)
        except (UsageError, KeyError, TypeError, ValueError) as error:
            logger.warning("Passing over the search in %s: %r", path, error)
    return {title: figures for title, figures in found.items() if figures}
