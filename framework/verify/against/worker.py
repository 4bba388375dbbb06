"""The entry of each rank that trains a stretch."""

from framework.launching.project import import_project
from framework.launching.trust import note_given_overrides
from framework.launching.worker import as_rank, lasting_imports
from framework.verify.against.orders import Orders


def run_stretch(orders_as_json: str) -> int:
    orders = Orders.model_validate_json(orders_as_json)

    def work() -> None:
        orders.request.check()
        note_given_overrides(orders.request.overrides)
        with lasting_imports():
            project = import_project(orders.request)  # first: it may set torch's variables
            from framework.verify.against.retraining import Retraining
        Retraining(project, orders).train()

    return as_rank(work)
