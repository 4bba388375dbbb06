"""Random models and steps whose gradients are drawn and not computed, so that they are the same on any machine."""

import functools
import hashlib

import numpy as np
import torch
from torch import nn

STEPS = 3


class Case:
    """Each step has its own count of micro-batches. Each of those uses a parameter once, twice or not at all."""

    def __init__(self, seed):
        self.seed, draw = seed, np.random.RandomState(seed)
        self.model = nn.ParameterList(_parameter(draw) for _ in range(draw.randint(1, 9)))
        self.model.append(self.model[0])  # tied
        self.bucket_bytes = int(draw.choice([1, 200, 2000, 2**20]))
        self.counts = draw.randint(1, 24, STEPS).tolist()
        self._chances = draw.choice([0, 0.1, 0.6, 1, 1], len(self.model))

    def loss(self, step, number):
        draw, loss = np.random.RandomState([self.seed, step, number]), torch.zeros(())
        for place in draw.permutation(len(self.model)).tolist():
            parameter = self.model[place]
            if draw.rand() < self._chances[place]:
                # Of many sizes, so that the order of additions shows. Some are zeros with a sign.
                values = draw.randint(-(2**24), 2**24, parameter.shape) * draw.choice([0.0, 1, 2**-9], parameter.shape)
                loss = loss + (parameter * torch.tensor(values).to(parameter)).sum().cpu().float()
        return loss

    def forwards(self, step, numbers):
        return [functools.partial(self.loss, step, number) for number in numbers]

    def take_gradients(self):
        gradients = [parameter.grad for parameter in self.model.parameters()]
        self.model.zero_grad()
        return gradients

    def by_definition(self, step):
        """Split at the largest power of two, and add the halves. A missing gradient is zeros, unless all are."""

        def total(leaves):
            if len(leaves) == 1:
                return leaves[0]
            left = 2 ** ((len(leaves) - 1).bit_length() - 1)
            return total(leaves[:left]) + total(leaves[left:])

        leaves = []
        for forward in self.forwards(step, range(self.counts[step])):
            if (loss := forward()).requires_grad:
                loss.backward()
            leaves.append(self.take_gradients())
        return [
            total([torch.zeros_like(parameter) if g is None else g for g in of_parameter])
            if any(g is not None for g in of_parameter)
            else None
            for parameter, *of_parameter in zip(self.model.parameters(), *leaves, strict=True)
        ]


def _parameter(draw):
    dtype = [torch.float32, torch.float32, torch.bfloat16, torch.float64][draw.randint(4)]
    values = torch.zeros(draw.randint(1, 7, draw.randint(5)).tolist(), dtype=dtype)
    if values.ndim == 4:
        values = values.to(memory_format=torch.channels_last)
    return nn.Parameter(values, requires_grad=bool(draw.rand() < 0.9))


def digest(gradients):
    """Of their bits, which float64 keeps."""
    parts = (b"none" if g is None else g.cpu().double().numpy().tobytes() for g in gradients)
    return hashlib.sha256(b"/".join(parts)).hexdigest()
