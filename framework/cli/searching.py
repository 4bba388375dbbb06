"""The subcommands that search: `study` and `pbt`."""

import signal
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from framework.cli.hardware import add_executor_flags, positive, take_hardware
from framework.cli.parser import AddCommand, add_config_flags, take_request
from framework.errors import UsageError

if TYPE_CHECKING:
    from framework.cluster.executors import Hardware
    from framework.launching.request import LaunchRequest
    from framework.search.storage.folder import StudyFolder

_STORAGE = "like postgresql://user@host/database, for workers on several machines (default: SQLite in the folder)"
_METRIC = "a name in metrics.jsonl, like val/loss, in place of the file's. Later commands remember it"
_ACCEPT = "go on although the code, the config or --set has changed, and rank all scores together"

_WINNER = -1


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _name(text: str) -> str:
    if not text.strip():
        raise UsageError("--metric is empty. Give a name like val/loss, or leave it out.")
    return text


def add_commands(command: AddCommand) -> None:
    sub = command(study, "Run trials of a config. The same command goes on after any stop, or adds workers.")
    add_config_flags(sub, for_search=True)
    sub.flag(
        "study_file",
        type=_path,
        metavar="FILE",
        help="in W&B's sweep format, or a list of experiments. A config with train.folds needs none",
    )
    sub.flag("wandb_sweep", metavar="ENTITY/PROJECT/ID", help="run agents for a sweep that W&B hosts instead")
    sub.flag("metric", type=_name, metavar="NAME", help=_METRIC)
    sub.flag("storage", metavar="URL", help=_STORAGE)
    sub.flag("count", type=positive(int), metavar="N", help="the most trials for this command to run")
    sub.flag("dry_run", action="store_true", help="print the size, what is done, and each trial's command")
    out_of_fold = "train nothing, and write the out-of-fold predictions of the winner, or of this trial's setting"
    sub.flag("predict", type=int, nargs="?", const=_WINNER, metavar="TRIAL", help=out_of_fold)
    sub.flag("strict", action="store_true", help="stop at the first trial that fails")
    sub.flag("retry_failed", action="store_true", help="run the failed points once more, as new trials")
    sub.flag("accept_deviation", action="store_true", help=_ACCEPT)
    sub.flag("best", action="store_true", help="from another terminal: print the best so far")
    sub.flag("halt", action="store_true", help="from another terminal: start no more trials")
    sub.flag("add_gpus", metavar="LIST", help="from another terminal: add these to the pool")
    sub.flag("remove_gpus", metavar="LIST", help="from another terminal: start no more trials on these")
    add_executor_flags(sub)

    sub = command(pbt, "Tune hyperparameters while training, with a population whose winner can be replayed.")
    add_config_flags(sub, for_search=True)
    sub.flag("study_file", type=_path, metavar="FILE", help="metric, parameters, population and interval")
    sub.flag("metric", type=_name, metavar="NAME", help=_METRIC)
    sub.flag(
        "population_id", "-p", metavar="ID", help="join this population, or -1 for the latest (default: a new one)"
    )
    sub.flag("replay", metavar="ID", help="train this population's winning schedule as one run")
    sub.flag("storage", metavar="URL", help=_STORAGE)
    lapse = "how long the claim of a worker that has died lasts (default: 30)"
    sub.flag("claim_seconds", type=positive(float), default=30, metavar="SECONDS", help=lapse)
    sub.flag("accept_deviation", action="store_true", help="go on although the code has changed")
    sub.flag("exploiter", "-e", action="store_true", help="has no effect: any worker runs the exploit step")
    add_executor_flags(sub, "-g")


def study(
    study_file: Path | None,
    wandb_sweep: str | None,
    metric: str | None,
    storage: str | None,
    count: int | None,
    dry_run: bool,
    predict: int | None,
    strict: bool,
    retry_failed: bool,
    **arguments: Any,
) -> int:
    from framework.cluster import fork_server
    from framework.logs.capture import announcing

    if study_file and wandb_sweep:
        raise UsageError("Give either --study_file or --wandb_sweep.")
    if predict is not None and (wandb_sweep or dry_run):
        raise UsageError("--predict goes with neither --wandb_sweep nor --dry_run. Leave one out.")
    if wandb_sweep and (storage or retry_failed or arguments["best"]):
        raise UsageError("W&B keeps a hosted sweep's results, so --storage, --retry_failed and --best do not apply.")
    orders = {name: arguments.pop(name) for name in ("best", "halt", "add_gpus", "remove_gpus")}
    arguments["snapshot"] &= not (dry_run or any(orders.values()))  # which run nothing, and so write nothing
    hardware, request = take_hardware(arguments), take_request(arguments)
    if not any(orders.values()):
        fork_server.start()  # so that it imports torch while this process imports the rest
    from framework.search.studies.config_study import ConfigStudy, study_folder, study_name
    from framework.search.studies.hosted_sweep import HostedSweep, sweep_name
    from framework.search.studies.trials import Limits

    if any(orders.values()):
        return _instruct(
            study_folder(request, sweep_name(wandb_sweep) if wandb_sweep else study_name(study_file)), **orders
        )
    with announcing(), nullcontext(request) if dry_run else _with_fixed_code(request, hardware) as request:
        search = (
            HostedSweep(request, wandb_sweep, metric)
            if wandb_sweep
            else ConfigStudy(request, study_file, storage, retry_failed, metric)
        )
        if predict is not None and isinstance(search, ConfigStudy):
            search.predict(hardware, None if predict == _WINNER else predict)
            return 0
        if not dry_run:
            search.run(hardware, Limits(count, strict))
            return 0
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
        for line in search.dry_run(count):
            print(line)
    return 0


def _with_fixed_code(request: "LaunchRequest", hardware: "Hardware") -> AbstractContextManager["LaunchRequest"]:
    from framework.search.base_config.same_code import from_a_snapshot

    hardware.cluster.check_command(request)
    return (
        nullcontext(request) if request.snapshot else from_a_snapshot(request, hardware.executor in ("slurm", "auto"))
    )


def _instruct(folder: "StudyFolder", best: bool, halt: bool, add_gpus: str | None, remove_gpus: str | None) -> int:
    from framework.search.storage.control_file import give_order

    if not folder.path.is_dir():
        raise UsageError(
            f"There is no study in {folder.path}. Give the config and study file that it was started with."
        )
    if best:
        record = folder.read()
        print(f"Trials: {record.get('tally', 'no trials')}.")
        print(f"Best: {record['best']}\nIts config: {folder.best}" if record.get("best") else "None has a result yet.")
        if record.get("edits"):
            print(record["edits"])
    if halt or add_gpus or remove_gpus:
        give_order(folder.path, halt, add_gpus, remove_gpus)
        print("Told the commands that are running this study now.")
    return 0


def pbt(
    study_file: Path | None,
    population_id: str | None,
    replay: str | None,
    metric: str | None,
    storage: str | None,
    claim_seconds: float,
    exploiter: bool,
    **arguments: Any,
) -> int:
    from framework.logs.capture import announcing
    from framework.search.pbt import population

    hardware, request = take_hardware(arguments), take_request(arguments)
    with announcing(), _with_fixed_code(request, hardware) as request:
        if replay is not None:
            population.replay(request, replay, hardware, metric)
        elif study_file is not None:
            population.evolve(request, study_file, population_id, storage, hardware, claim_seconds, metric)
        else:
            raise UsageError("--study_file is missing. Give it, or --replay ID.")
    return 0
