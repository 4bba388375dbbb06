"""Callbacks as users write them."""

import copy
import random

import numpy as np
import torch

from samerun import Callback


class Gambler(Callback):
    """Draws from every generator at every point, and keeps what it drew."""

    def __init__(self):
        self.draws = [torch.rand(1).item()]

    def draw(self, *_):
        self.draws.append(random.random() + float(np.random.rand()) + torch.rand(1).item())

    before_update = after_step = before_evaluation = after_evaluation = draw

    def before_training(self, trainer):
        torch.rand(3)

    def state_dict(self):
        return {"draws": self.draws}

    def load_state_dict(self, state):
        self.draws = state["draws"]


class Annealed(Callback):
    """Adds noise to the gradients, less each time."""

    def __init__(self, scale=0.1):
        self.scale = scale

    def before_update(self, trainer):
        self.scale *= 0.8
        for weight in trainer.model.parameters():
            if weight.grad is not None:
                weight.grad.add_(torch.randn_like(weight), alpha=self.scale)

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]


class Swapping(Callback):
    """Evaluates other weights by swapping them in and out, as callbacks for other frameworks do."""

    def before_evaluation(self, trainer):
        self.own = copy.deepcopy(trainer.model.state_dict())
        trainer.model.head.weight.data.zero_()

    def after_evaluation(self, trainer, metrics):
        trainer.model.load_state_dict(self.own)


class Asks(Callback):
    def __init__(self, what, at, rank=0, point="after_step"):
        def ask(trainer, *_):
            if trainer.num_iterations == at and trainer.rank == rank:
                getattr(trainer, f"request_{what}")()

        setattr(self, point, ask)


def asks(what, at, **options):
    return {"name": Asks, "what": what, "at": at, **options}
