"""`samerun pbt`: starting, joining and replaying a population."""

import functools
import logging
import os
import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from framework.cluster import fork_server
from framework.cluster.executors import Executor, Hardware
from framework.config.plain import describe_changes, to_plain
from framework.errors import UsageError, abridge, blamed_on
from framework.launching.request import LaunchRequest
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.json_files import Row, read_json, write_json
from framework.search.base_config.metric_choice import baseline_with_metric
from framework.search.base_config.reading import read_baseline
from framework.search.base_config.remembered import check_stored_values, to_remember, with_remembered
from framework.search.base_config.same_code import first_difference
from framework.search.dispatch import dispatch
from framework.search.pbt.evolution import Turn, first_round
from framework.search.pbt.file import PbtFile, read_pbt_file
from framework.search.pbt.folder import FORMAT, PopulationFolder
from framework.search.pbt.members import Members
from framework.search.pbt.table import Table
from framework.search.pbt.winner import Replay, read_schedule, write_winner
from framework.search.pbt.worker import Worker, describe
from framework.search.storage.databases import Database, database_failures

logger = logging.getLogger(__name__)


def evolve(
    request: LaunchRequest,
    study_file: Path,
    population: str | None,
    storage: str | None,
    hardware: Hardware,
    lease: float,
    metric: str | None = None,
) -> None:
    fork_server.start()
    file = read_pbt_file(study_file, has_begun=population is not None)
    if population is None:
        folder = _create(request, file, study_file, storage, hardware, metric)
    else:
        folder = PopulationFolder.find(request.config.home, population)
    record = folder.read()
    if changes := describe_changes(record["file"], _as_recorded(file)):
        raise UsageError(
            f"{study_file} is not the file that population {folder.number} began with: {abridge(changes, 4)}. "
            "Change it back, or leave out -p to start a new population."
        )
    _check_metric(folder, metric)
    if population is not None and record["metric"] != file.rules.metric.name:
        logger.warning(
            "The metric %s is taken as %s, as the population began.", file.rules.metric.name, record["metric"]
        )
    file = file.scored_by(record["metric"], record.get("goal", file.rules.metric.goal))
    members, executor = _join(folder, request, hardware, check=population is not None)
    with ExitStack() as undo, database_failures():
        table = Table(_database(folder, storage), record["id"], undo)
        if not (turns := table.turns()):
            raise UsageError(
                f"This database does not know population {folder.number}, which began in "
                f"{record['storage'] or folder.database}. Name that one, with --storage or the PG variables."
            )
        if population is not None:
            stored = [members.fixed, *(turn.values for turn in turns)]
            check_stored_values(members.base, stored, file.examples, folder.path)
            _check_code(folder, members, turns[-2 * file.rules.population :])
        logger.info(
            "Working on %s, %d member(s) at once. Others join with -p %d.", folder.path, executor.workers, folder.number
        )
        worker = Worker(folder, table, replace(file, seed=record["seed"]), members, lease)
        dispatch(worker, executor)
    assert worker.winner is not None, "dispatch returns only once there is one"
    write_winner(folder, file, worker.winner, worker.history)
    print(f"\nThe winner is member {worker.winner.member}: {members.metric} {worker.winner.score:.5g}")
    print(f"It ended with {describe(worker.winner)}.\nWeights: {folder.weights}\nSchedule: {folder.schedule}")
    if kinds := deviation_kinds(read_json(folder.schedule)):
        logger.warning("The winner is not the run that its schedule describes. Its deviations: %s.", abridge(kinds, 8))


def replay(request: LaunchRequest, population: str, hardware: Hardware, metric: str | None = None) -> None:
    fork_server.start()
    folder = PopulationFolder.find(request.config.home, population)
    _check_metric(folder, metric)
    members, executor = _join(folder, request, hardware, check=True)
    stored = [members.fixed, *(interval["values"] for interval in read_schedule(folder))]
    check_stored_values(members.base, stored, {}, folder.path)
    Replay(folder, members, executor).run()
    print(f"\n{folder.replay} has ended with the winner's weights, bit for bit.")


def _check_metric(folder: PopulationFolder, flag: str | None) -> None:
    record = folder.read()
    if flag not in (None, record["metric"], record.get("metric_flag")):
        raise UsageError(
            f"Population {folder.number} is scored by {record['metric']}. Leave out --metric, or start a new "
            "population."
        )


def _check_code(folder: PopulationFolder, members: Members, turns: list[Turn]) -> None:
    """Against the latest of these intervals that has saved. So a change that was accepted is not asked about again."""
    if members.base.accept_deviation or folder.schedule.exists():
        return
    saved: dict[int, Turn] = {}
    for turn in turns:
        with suppress(FileNotFoundError):
            if folder.of(turn).checkpoints():
                saved[folder.of(turn).record.stat().st_mtime_ns] = turn
    if not saved:
        return
    latest = saved[max(saved)]
    found = first_difference([members.request(folder.of(latest), latest.values)])
    if found and folder.of(latest).read_record():  # another worker may have ended a round, and removed the folder
        raise UsageError(
            f"The members of population {folder.number} ran {found[1]}, so new scores could not be compared with "
            "theirs. Undo the change, or start a new population. To go on all the same, give --accept_deviation once."
        )


def _as_recorded(file: PbtFile) -> Row:
    """The order of the parameters decides which draw each gets."""
    return {key: repr(to_plain(value)) for key, value in file.content.items()}


def _check(request: LaunchRequest, file: PbtFile) -> Row:
    from framework.search.pbt.checks import check_population

    return check_population(request, file)


def _create(
    request: LaunchRequest, file: PbtFile, path: Path, storage: str | None, hardware: Hardware, metric: str | None
) -> PopulationFolder:
    if storage is None and {"PGHOST", "PGDATABASE", "PGSERVICE"} & os.environ.keys():
        logger.info("The PG variables are set, so the workers' table is in PostgreSQL.")
        storage = "postgresql://"
    if storage is not None:
        Database.choose(storage, Path()).check()
    nproc = hardware.build(request.nproc, request.device).nproc
    with blamed_on(path):
        baseline = baseline_with_metric(request, file.examples, file.rules.metric, metric)
        assert baseline.metric is not None, "the file has one"
        baseline.refuse_folds("A population")
        file = replace(file.scored_by(baseline.metric.name, baseline.metric.goal), seed=baseline.seed)
        fixed = fork_server.call(functools.partial(_check, request, file))
    folder, name = PopulationFolder.create(request.config.home), uuid.uuid4().hex
    database = Database.choose(storage, folder.database)
    with ExitStack() as undo, database_failures():
        Table(database, name, undo).add_round(first_round(file))
    threads = os.environ.get("OMP_NUM_THREADS", "")
    record = {
        **{"format": FORMAT, "id": name, "storage": database.remembered, "file": _as_recorded(file)},
        **{"metric": file.rules.metric.name, "params_hash": baseline.params_hash, "seed": baseline.seed},
        **{"overrides": to_remember(request), "fixed": fixed | baseline.monitoring},
        **{"processes": nproc, "threads": int(threads) if threads.isdecimal() else 1},
        "metric_flag": metric,
        "goal": file.rules.metric.goal,
    }
    write_json(folder.record, record)
    return folder


def _join(
    folder: PopulationFolder, request: LaunchRequest, hardware: Hardware, check: bool
) -> tuple[Members, Executor]:
    """Everything that decides a bit of the result is as the population began."""
    record = folder.read()
    base = replace(request, config_file=str(request.config.path), nproc=record["processes"])
    base = with_remembered(base, record["overrides"], folder.path)
    base = replace(base, mirror_part=f"{folder.path.name}-{record['id'][:8]}")
    executor = hardware.build(request.nproc or record["processes"] // hardware.cluster.nodes, request.device)
    if executor.nproc != base.nproc:
        raise UsageError(
            f"Population {folder.number} trains each member on {base.nproc} process(es). Ask for the same."
        )
    if check:
        baseline = read_baseline(base, {}, None)
        if not baseline.has_hash(record["params_hash"]) or baseline.seed != record["seed"]:
            raise UsageError(
                f"The config or --set has changed since population {folder.number} began. Change it back (a member's "
                "config_train.yaml shows how it was), or start a new population."
            )
    return Members(base, record["fixed"], record["threads"], record["metric"]), executor


def _database(folder: PopulationFolder, storage: str | None) -> Database:
    remembered = folder.read()["storage"]
    if storage is not None and remembered is None:
        raise UsageError(f"Population {folder.number} keeps its table in {folder.database}. Leave out --storage.")
    return Database.choose(storage or remembered, folder.database)
