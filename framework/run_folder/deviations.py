"""The deviations that a run's summary lists."""

from framework.run_folder.json_files import Row


def deviation_kinds(summary: Row) -> list[str]:
    return list(dict.fromkeys(deviation["kind"] for deviation in summary.get("deviations", ())))
