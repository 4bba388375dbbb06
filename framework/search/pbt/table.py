"""The table through which a population's workers agree. Every change is one statement, so a kill leaves no half.

A claim is a lease by the database's clock, and its number is a token: a later claim makes an earlier one's writes miss.
"""

import json
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from typing import Any, TypeVar

import yaml

from framework.config.plain import to_yaml
from framework.search.pbt.evolution import Outcome, Turn
from framework.search.storage.databases import Database, sqlalchemy

Result = TypeVar("Result")

NAME = "samerun_pbt_v1"  # the format's version is in the name, because many populations share a database
_PATIENCE = 60.0  # seconds of deadlocks, or of a server that is away
_NOW = {"postgresql": "EXTRACT(EPOCH FROM clock_timestamp())", "sqlite": "(julianday('now') - 2440587.5) * 86400"}


class Table:
    """A population's turns and the claims on them, in a database."""

    def __init__(self, database: Database, population: str, undo: ExitStack) -> None:
        database.check()
        self._sql = sql = sqlalchemy()
        self._engine, self._population = database.engine(), population
        undo.callback(self._engine.dispose)
        self._table = sql.Table(
            NAME,
            sql.MetaData(),
            sql.Column("population", sql.String(32), primary_key=True),
            sql.Column("round", sql.Integer, primary_key=True),
            sql.Column("member", sql.Integer, primary_key=True),
            sql.Column("parent", sql.Integer),
            sql.Column("parameters", sql.Text, nullable=False),
            sql.Column("attempt", sql.Integer, nullable=False, default=0),
            sql.Column("claimed_until", sql.Double, nullable=False, default=0),
            sql.Column("outcome", sql.Text),
        )
        self._now = sql.literal_column(f"({_NOW[self._engine.name]})", sql.Double)
        try:
            self._table.create(self._engine, checkfirst=True)
        except sql.exc.DBAPIError:  # another worker made it between the look and the making
            self._table.create(self._engine, checkfirst=True)

    def turns(self, first_round: int = 0) -> list[Turn]:
        return self._select(self._table.c.round >= first_round)

    def unclaimed(self) -> list[Turn]:
        return self._select(self._table.c.outcome.is_(None), self._table.c.claimed_until < self._now)

    def add_round(self, turns: Sequence[Turn]) -> bool:
        """All of them or none. False if another worker has added the round."""
        rows = [
            {"population": self._population, "round": t.round, "member": t.member, "parent": t.parent}
            | {"parameters": to_yaml(t.values)}
            for t in turns
        ]
        with suppress(self._sql.exc.IntegrityError):
            self._execute(self._table.insert().values(rows), lambda result: None)
            return True
        return False

    def claim(self, turn: Turn, seconds: float) -> Turn | None:
        lapsed = self._table.c.claimed_until < self._now
        won = self._change(turn, lapsed, attempt=turn.attempt + 1, claimed_until=self._now + seconds)
        return replace(turn, attempt=turn.attempt + 1) if won else None

    def renew(self, turn: Turn, seconds: float) -> bool:
        return self._change(turn, claimed_until=self._now + seconds)

    def give_back(self, turn: Turn) -> None:
        self._change(turn, claimed_until=0)

    def finish(self, turn: Turn, outcome: Outcome) -> bool:
        return self._change(turn, outcome=json.dumps(asdict(outcome)))

    def _change(self, turn: Turn, *conditions: Any, **changes: Any) -> bool:
        """Only while it has no outcome, and nobody has claimed it since."""
        columns = self._table.c
        same = (columns.round == turn.round, columns.member == turn.member, columns.attempt == turn.attempt)
        where = (columns.population == self._population, *same, columns.outcome.is_(None), *conditions)
        return self._execute(self._table.update().where(*where).values(changes), lambda result: bool(result.rowcount))

    def _select(self, *conditions: Any) -> list[Turn]:
        columns = self._table.c
        query = self._table.select().where(columns.population == self._population, *conditions)
        return [
            Turn(
                *(row.round, row.member, row.parent, yaml.safe_load(row.parameters), row.attempt),
                Outcome(**json.loads(row.outcome)) if row.outcome else None,
            )
            for row in self._execute(query.order_by(columns.round, columns.member), list)
        ]

    def _execute(self, statement: Any, read: Callable[[Any], Result]) -> Result:
        deadline = time.monotonic() + _PATIENCE
        while True:
            try:
                with self._engine.connect() as connection:
                    return read(connection.execute(statement))
            except self._sql.exc.OperationalError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(random.uniform(0.05, 0.5))
