"""The process in which MLflow's client runs. It answers each call of an `MlflowTracker` with a result or an error."""

import logging
import sys
from logging.handlers import BufferingHandler
from multiprocessing.connection import Connection

from framework.distributed.signals import die_with_parent
from framework.errors import UsageError
from framework.tracking.tracker import Unreachable


def main() -> None:
    die_with_parent(int(sys.argv[2]))
    connection, log = Connection(int(sys.argv[1])), BufferingHandler(sys.maxsize)
    logging.getLogger("framework").addHandler(log)
    logging.getLogger("framework").setLevel(logging.INFO)
    while True:
        method, arguments = connection.recv()
        try:
            if method == "__init__":
                from framework.tracking.mlflow_run import MlflowRun  # here, so that a broken install is reported

                run, result = MlflowRun(*arguments), None
            else:
                result = getattr(run, method)(*arguments)
        except (UsageError, Unreachable) as error:
            result = error
        except Exception as error:  # to unpickle one of MLflow's, the trainer's process would import it
            result = RuntimeError(f"{type(error).__name__}: {error}")
        connection.send((result, [(record.levelno, record.getMessage()) for record in log.buffer]))
        log.flush()
