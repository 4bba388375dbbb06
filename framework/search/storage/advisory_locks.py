"""PostgreSQL's advisory locks, which last as long as one connection."""

import hashlib
from typing import Any

from framework.search.storage.databases import Database, sqlalchemy

# The transaction stays open, because only then does PgBouncer in transaction mode keep one session for us, and end it
# when we go. It writes nothing and keeps no snapshot. With the keepalives, a machine that vanishes loses its locks.
_BEGIN = (
    "BEGIN ISOLATION LEVEL READ COMMITTED",
    "SET LOCAL idle_in_transaction_session_timeout = 0",
    "SET LOCAL tcp_keepalives_idle = 20",
    "SET LOCAL tcp_keepalives_interval = 5",
    "SET LOCAL tcp_keepalives_count = 4",
)


class AdvisoryLocks:
    """Named locks on one connection. After an error none is held, and the next call connects again."""

    def __init__(self, database: Database) -> None:
        self._engine = database.engine()
        self._connection: Any = None
        self._held = set[str]()

    def holds(self, name: str) -> bool:
        """As of the last call."""
        return name in self._held

    def acquire(self, name: str) -> bool:
        """Never waits. True also if it is ours already."""
        if name not in self._held and self._execute(f"SELECT pg_try_advisory_lock({_key(name)})").scalar():
            self._held.add(name)
        return name in self._held

    def release(self, name: str) -> None:
        if name in self._held:
            self._held.remove(name)
            try:
                self._execute(f"SELECT pg_advisory_unlock({_key(name)})")
            except sqlalchemy().exc.DBAPIError:
                return  # it has gone with the connection

    def close(self) -> None:
        """With no rollback, after which a pooler would hand the session and its locks to another client."""
        self._held.clear()
        if self._connection is not None:
            self._connection.invalidate()
            self._connection.close()
            self._connection = None

    def _execute(self, statement: str) -> Any:
        try:
            if self._connection is None:
                self._connection = self._engine.connect()
                for setting in _BEGIN:
                    self._connection.exec_driver_sql(setting)
            return self._connection.exec_driver_sql(statement)
        except sqlalchemy().exc.DBAPIError:
            self.close()
            raise


def _key(name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"samerun {name}".encode()).digest()[:8], "big", signed=True)
