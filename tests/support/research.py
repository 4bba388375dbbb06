"""The toy task with the things that research code does to a model as it trains. `configs["does"]` lists them."""

import random

import torch
from torch import nn

from tests.support import toy


class Centring(nn.Module):
    """Its buffer is made, filled or lengthened by the forward pass."""

    transient = ("means",)  # so those of a step's first micro-batch are enough

    def __init__(self, how):
        super().__init__()
        self.how = how
        if how != "makes":
            self.register_buffer("means", None if how == "sets" else torch.empty(0, dtype=torch.int64))

    def forward(self, x):
        means = getattr(self, "means", None)
        is_unset = means is None or not len(means)
        if self.training and (is_unset or self.how == "grows"):
            mean = x.detach().mean(0, keepdim=True)
            self.register_buffer("means", means := mean if is_unset else torch.cat([means, mean]))
        elif is_unset:
            return x
        return x - means.mean(0)


class Master(torch.optim.Optimizer):
    """Its state has other dtypes than the weights."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(master=[weight.double()], count=torch.tensor(2**24 + 1), rule="descent")
                assert state["rule"] == "descent"
                state["count"] += 1
                weight.copy_(state["master"][0].sub_(weight.grad, alpha=group["lr"] * (1 + state["count"].item() % 2)))


class Research(toy.Toy):
    temperature = 1.0
    transient = ("temperature",)  # wrongly, if it "forgets"

    def does(self, what):
        return what in self.configs["does"]

    def build_model(self):
        net = super().build_model()
        for how in filter(self.does, ("makes", "sets", "fills", "grows")):
            net.body.append(Centring(how))
        if self.does("observes"):
            net.body.append(torch.ao.quantization.FakeQuantize())
        if self.does("compiles"):
            net.head = torch.compile(net.head, backend="eager")
        return net

    def before_training(self):
        if self.does("thaws"):
            self.model.head.requires_grad_(False)

    def compute_loss(self, batch):
        return {name: self.temperature * term for name, term in super().compute_loss(batch).items()}

    def happen(self, moment):
        if self.configs.get("events", {}).get(moment) == "crash":  # on every rank, so that all can start again
            toy.crash()
        super().happen(moment)

    def loss_count(self, batch):
        return random.randint(1, 9) if self.does("counts at random") else None

    def after_step(self):
        if self.num_iterations == 3 and self.does("thaws"):
            self.model.head.requires_grad_(True)
        if self.num_iterations == 2 and self.does("stills"):
            self.model.body.eval()
            self.model.body[0].requires_grad_(False)
        if self.does("forgets"):
            self.temperature *= 1.1
        super().after_step()

    def after_evaluation(self, metrics):
        if self.does("listens"):
            self.heat += metrics["val/loss"]
