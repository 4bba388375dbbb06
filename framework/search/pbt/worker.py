"""A worker of a population: the source of work for `dispatch`."""

import logging
from collections import Counter

from framework.cluster.executors import OUTPUT
from framework.config.secrets import masked
from framework.errors import RunFailure, abridge
from framework.report.formats import show
from framework.run_folder.deviations import deviation_kinds
from framework.run_folder.folder import RunFolder
from framework.run_folder.json_files import read_json
from framework.search.base_config.same_code import CodeWatch
from framework.search.dispatch import MOST_RESTARTS, Throttle, failure_reason
from framework.search.pbt import evolution
from framework.search.pbt.evolution import Turn
from framework.search.pbt.file import PbtFile
from framework.search.pbt.folder import PopulationFolder
from framework.search.pbt.members import Members
from framework.search.pbt.table import Table

logger = logging.getLogger(__name__)


class Worker:
    """Claims and trains members' intervals, and adds the next round when one has ended."""

    def __init__(self, folder: PopulationFolder, table: Table, file: PbtFile, members: Members, lease: float) -> None:
        self.folder, self.table, self.file, self.members, self.lease = folder, table, file, members, lease
        self.history: list[Turn] = []  # of the rounds that have ended
        self.winner: Turn | None = None
        self._round, self._restarts = 0, Counter[tuple[int, int]]()
        self._watch, self._warned_of = CodeWatch(), set[str]()

    def has_work(self) -> bool:
        self._catch_up()
        return self.winner is None and bool(self.table.unclaimed())

    def _catch_up(self) -> None:
        """Take in the rounds that have ended, and add the next if nobody has."""
        size, metric = self.file.rules.population, self.file.rules.metric
        turns = [] if self.winner else self.table.turns(self._round)
        while len(turns) >= size and all(turn.outcome for turn in turns[:size]):
            ended, turns = turns[:size], turns[size:]
            self.history, self._round, self.winner = (
                self.history + ended,
                self._round + 1,
                evolution.winner(ended, metric),
            )
            if not turns:
                following = [] if self.winner else evolution.next_round(ended, self.file)
                if following and self.table.add_round(following):
                    self._announce(ended, following)
                self.folder.publish(self.history, metric, self.winner)

    def _announce(self, ended: list[Turn], following: list[Turn]) -> None:
        metric = self.file.rules.metric
        best = evolution.ranking(ended, metric)[0]
        logger.info(
            "Round %d has ended. The best is member %d: %s %.5g.", best.round, best.member, metric.name, best.score
        )
        for turn in following:
            if turn.parent != turn.member:
                logger.info("Member %d takes over from member %s, with %s.", turn.member, turn.parent, describe(turn))

    def claim(self) -> "_RunningInterval | None":
        for free in self.table.unclaimed():
            if turn := self.table.claim(free, self.lease):
                self._catch_up()
                size = self.file.rules.population
                parent = None if turn.parent is None else self.history[(turn.round - 1) * size + turn.parent]
                try:
                    self.folder.copy_start_state(turn, parent)
                except RunFailure:
                    if self.table.renew(turn, 0):  # otherwise we slept, and the population has moved on
                        raise
                    continue
                return _RunningInterval(self, turn)
        return None

    def is_done(self) -> bool:
        return self.winner is not None

    def refresh(self) -> None:
        pass

    def conclude(self, turn: Turn, status: int, stopped: bool) -> None:
        folder, name = self.folder.of(turn), f"Round {turn.round}, member {turn.member}"
        outcome = None
        try:
            if ours := self.table.renew(turn, self.lease):
                outcome = self.members.outcome(folder, status)
                ours = outcome is None or self.table.finish(turn, outcome)
        finally:
            self.table.give_back(turn)  # does nothing once it has an outcome, or is another's
        if not ours:
            logger.warning("%s: this worker's claim lapsed, and another has taken over.", name)
        elif outcome is not None:
            score = "not finite" if outcome.score is None else f"{self.members.metric} {outcome.score:.5g}"
            logger.info("%s: %s at iteration %d, with %s.", name, score, outcome.iter, describe(turn))
            self._check_for_changes(name, folder)
        elif not stopped:
            self._restarts[turn.round, turn.member] += 1
            if status < 128 or self._restarts[turn.round, turn.member] > MOST_RESTARTS:
                raise RunFailure(
                    f"{name} failed, with {describe(turn)}: {failure_reason(folder.path, status)}\n"
                    f"See {folder.path / OUTPUT}. Once the cause is fixed, go on with -p {self.folder.number}."
                )

    def _check_for_changes(self, name: str, folder: RunFolder) -> None:
        """Once for each edited file and each kind of deviation. Either makes the members' scores hard to compare."""
        if files := self._watch.new_edits(folder):
            edits = f"{name} ran other code than earlier members, because of changes to {abridge(files, 6)}."
            if not self.members.base.accept_deviation:
                raise RunFailure(
                    f"{edits} Start a new population. To rank the members together all the same, go on with "
                    f"-p {self.folder.number} --accept_deviation."
                )
            logger.warning("%s", edits)
        if kinds := sorted(set(deviation_kinds(read_json(folder.summary))) - self._warned_of):
            self._warned_of.update(kinds)
            logger.warning("%s has a deviation (%s). See its summary.json.", name, ", ".join(kinds))


class _RunningInterval:
    """The work item for a claimed turn, which renews the claim while it trains."""

    def __init__(self, worker: Worker, turn: Turn) -> None:
        self._worker, self._turn, self._renewals, self._lost = worker, turn, Throttle(worker.lease / 4), False
        pause_at = worker.file.pause_after(turn.round)
        self.job = worker.members.job(worker.folder.of(turn), turn.values, pause_at, f"member-{turn.member}")

    def should_stop(self) -> bool:
        if not self._lost and self._renewals.is_due():
            self._lost = not self._worker.table.renew(self._turn, self._worker.lease)
        return self._lost

    def end(self, status: int, stopped: bool) -> None:
        self._worker.conclude(self._turn, status, stopped)


def describe(turn: Turn) -> str:
    return ", ".join(f"{key}={show(value)}" for key, value in masked(turn.values).items())
