"""Where a search keeps its table: SQLite in its own folder, or PostgreSQL."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from framework.config.secrets import masked
from framework.errors import RunFailure, UsageError, import_extra, import_for_search

_PATIENCE = 60  # seconds that SQLite waits for another writer
_CONNECTION = {
    "connect_timeout": 10,
    # A connection that is cut in silence fails after 15 s, where the system's defaults take from minutes to hours.
    **{"keepalives_idle": 5, "keepalives_interval": 5, "keepalives_count": 2, "tcp_user_timeout": 15_000},
    "prepare_threshold": None,  # behind PgBouncer, the next statement may reach a session that has not prepared it
}


def sqlalchemy() -> ModuleType:
    return import_for_search("sqlalchemy")


@dataclass(frozen=True)
class Database:
    """The URL of a search's database, and the options to connect with."""

    url: str
    engine_options: dict[str, Any]
    remembered: str | None  # the URL without its password. None for the default.

    @property
    def is_postgresql(self) -> bool:
        return self.url.startswith("postgresql")

    @classmethod
    def choose(cls, storage: str | None, default: Path) -> "Database":
        if storage is None:
            return cls._sqlite(default, None)
        try:
            url = sqlalchemy().make_url(storage)
        except (sqlalchemy().exc.ArgumentError, ValueError):
            url = None
        if url and url.drivername == "sqlite" and url.database not in (None, "", ":memory:"):
            file = Path(url.database).expanduser().absolute()
            return cls._sqlite(file, f"sqlite:///{file}")
        if not url or url.get_backend_name() not in ("postgres", "postgresql"):
            raise UsageError(
                f"--storage cannot be {masked(storage)!r}. Give it like postgresql://user@host/database or "
                "sqlite:///file.db."
            )
        import_extra("psycopg", "psycopg", "PostgreSQL", "pip install 'psycopg[binary]'")
        public = url._replace(drivername="postgresql", password=None).difference_update_query(["password"])
        options = {"pool_pre_ping": True, "connect_args": _CONNECTION}
        return cls(url.set(drivername="postgresql+psycopg").render_as_string(False), options, str(public))

    @classmethod
    def _sqlite(cls, file: Path, remembered: str | None) -> "Database":
        def connect() -> sqlite3.Connection:  # by path, because a folder's name may mean something in a URL
            return sqlite3.connect(file, timeout=_PATIENCE, check_same_thread=False)

        return cls("sqlite:///file", {"creator": connect}, remembered)

    def engine(self) -> Any:
        """Each statement is a transaction, so a process that is frozen between two holds nobody up."""
        return sqlalchemy().create_engine(self.url, isolation_level="AUTOCOMMIT", **self.engine_options)

    def check(self) -> None:
        engine = self.engine()
        try:
            with engine.connect() as connection:
                sqlalchemy().inspect(connection).get_table_names()
        except sqlalchemy().exc.DBAPIError as error:
            raise UsageError(
                f"Cannot open the database {self.remembered or 'in the folder'}: {_cause(error)}. Check --storage, and "
                "give a password there or in PGPASSWORD."
            ) from None
        finally:
            engine.dispose()


@contextmanager
def database_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if found := _database_error(error):
            raise RunFailure(f"The database failed: {_cause(found)}. Go on once it is back.") from None
        raise


def connection_error(error: BaseException) -> str | None:
    """Its cause, if it may pass on a new connection."""
    found = _database_error(error)
    may_pass = found and (found.connection_invalidated or isinstance(found, sqlalchemy().exc.OperationalError))
    return _cause(found) if may_pass else None


def _database_error(error: BaseException | None) -> Any:
    """Optuna wraps some, and fails again while it handles others."""
    while error is not None and not isinstance(error, sqlalchemy().exc.DBAPIError):
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return error


def _cause(error: Any) -> str:
    """The driver's first error. A rollback on a lost connection may have failed after it."""
    first = error.orig
    while type(first.__context__).__module__.startswith("psycopg"):
        first = first.__context__
    return str(first).strip().partition("\n")[0].rstrip(".")
