"""What the trainer's methods can read of the work in hand, and what they log and request meanwhile."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from framework.data.loading import Batch


@dataclass
class Requests:
    """This rank's, which the others have yet to hear of."""

    stop: bool = False
    save: bool = False
    evaluation: bool = False


class Text(NamedTuple):
    """What `Trainer.log_text` was given."""

    batch: int  # the number of the batch that logged it, or -1 outside any
    table: list[dict[str, Any]]


@dataclass(frozen=True)
class Split:
    """One that is being evaluated, or predicted."""

    name: str
    folder: Callable[[], Path]  # asked each time, because the run's folder may be renamed meanwhile
    batch_size: int | None
    evaluators: dict[str, Any] = field(default_factory=dict)
    predicted: Any = None  # its dataset, in a prediction
    texts: dict[str, Text] = field(default_factory=dict)


class Current:
    """The micro-batch, the phase and the split that the trainer's methods are being called for."""

    def __init__(self) -> None:
        self.batch: Batch | None = None
        self.phase: str | None = None
        self.split: Split | None = None
        self.step_skipped = False
        self.has_row = False  # `Trainer.is_due` has said yes in this step
        self.logged: dict[str, Any] = {}
        self.images: dict[str, bytes] = {}
        self.texts: dict[str, Text] = {}
        self.requests = Requests()

    def call_with(self, batch: Batch, method: Callable[[Any], Any], argument: Any) -> tuple[Any, dict[str, Any]]:
        """What `method` returns for the batch's data or what was made of it, and the values that it logs."""
        outer, self.batch, self.logged = self.logged, batch, {}
        try:
            return method(argument), self.logged
        finally:
            self.batch, self.logged = None, outer

    @contextmanager
    def in_split(self, split: Split) -> Iterator[Mapping[str, Any]]:
        """Gives the values that are logged meanwhile, outside any batch."""
        outer, self.split, self.logged = (self.split, self.logged), split, {}
        try:
            yield self.logged
        finally:
            self.split, self.logged = outer

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Whatever is logged or requested in here is dropped."""
        outer = self.logged, self.images, self.texts, self.requests
        self.logged, self.images, self.texts, self.requests = {}, {}, {}, Requests()
        try:
            yield
        finally:
            self.logged, self.images, self.texts, self.requests = outer

    def begin_step(self) -> None:
        self.logged, self.texts, self.step_skipped, self.has_row = {}, {}, False, False

    def add_text(self, name: str, table: list[dict[str, Any]]) -> None:
        """The first batch that logs a name has the last word, unless the name is also logged outside any batch."""
        texts = self.split.texts if self.split else self.texts
        text = Text(self.batch.number if self.batch else -1, table)
        if table and (name not in texts or text.batch <= texts[name].batch):
            texts[name] = text

    def take_logged(self) -> dict[str, Any]:
        """Texts that have not been written by now are dropped."""
        logged, self.logged, self.texts = self.logged, {}, {}
        return logged

    def take_images(self) -> dict[str, bytes]:
        images, self.images = self.images, {}
        return images

    def take_requests(self) -> Requests:
        requests, self.requests = self.requests, Requests()
        return requests
