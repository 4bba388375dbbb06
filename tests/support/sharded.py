"""A tiny transformer with what makes sharding hard: tied weights, dropout, a scalar, odd sizes and a rare branch."""

import os

import torch
from torch import nn
from torch.utils.data import Dataset

from framework import Trainer
from tests.support import toy
from tests.support.groups import in_group

WORDS = 23


class Sentences(Dataset):
    """Of several lengths, padded with -100."""

    def __init__(self, size):
        generator = torch.Generator().manual_seed(size)
        self.tokens = (torch.randint(WORDS, (size, 1), generator=generator) + torch.arange(7) ** 2) % WORDS
        self.tokens[torch.arange(7) >= torch.randint(3, 8, (size, 1), generator=generator)] = -100

    def __len__(self):
        return len(self.tokens)

    def __getitem__(self, index):
        return {"tokens": self.tokens[index], "index": index}


class Block(nn.Module):
    """Every block reads the embeddings twice too, so their gradient is a sum whose grouping shows in its bits."""

    def __init__(self, width):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(width, 2, 19, 0.1, batch_first=True)
        self.gate, self.rare = nn.Linear(width, 1), nn.Linear(width, width)

    def forward(self, hidden, embedded, is_rare):
        mask = nn.Transformer.generate_square_subsequent_mask(hidden.shape[1], hidden.device)
        hidden = self.layer(hidden + embedded, mask) + self.gate(embedded).sigmoid() * embedded
        return hidden + self.rare(hidden) if is_rare else hidden


class Transformer(nn.Module):
    def __init__(self, width=14, depth=2):
        super().__init__()
        self.embedding, self.blocks = nn.Embedding(WORDS, width), nn.ModuleList(Block(width) for _ in range(depth))
        self.head, self.scale, self.never = nn.Linear(width, WORDS), nn.Parameter(torch.tensor(0.3)), nn.Linear(2, 2)
        self.head.weight = self.embedding.weight
        self.register_buffer("positions", torch.randn(12, width), persistent=False)

    def forward(self, tokens, is_rare=False):
        hidden = embedded = self.embedding(tokens.clamp(min=0)) + self.positions[: tokens.shape[1]]
        for block in self.blocks:
            hidden = block(hidden, embedded, is_rare)
        return self.scale * self.head(hidden)

    def generate(self, tokens, length):
        while tokens.shape[1] < length:
            tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(2)], 1)
        return tokens


class Language(Trainer):
    def compute_loss(self, batch):
        scores = self.model(batch["tokens"][:, :-1], any(index % 13 == 0 for index in self.batch_indices))
        return nn.functional.cross_entropy(scores.flatten(0, 1), batch["tokens"][:, 1:].flatten())

    def loss_count(self, batch):
        return (batch["tokens"][:, 1:] >= 0).sum()


def config(out_dir=None, shard=True, **changes):
    """A step has five micro-batches and an evaluation three batches, which divide by no process count."""
    own = {
        "model": {"name": Transformer},
        "data": {"train": {"name": Sentences, "size": 50}, "evaluate": {"val": {"name": Sentences, "size": 19}}},
        "train": {"batch_size": 14, "micro_batch_size": 3, "iters": 6, "log_every": 1, "bitwise": True},
        "optim__clip_grad_norm": 0.5,
        "checkpoint__every": 2,
        "distributed__shard": shard,
    }
    return toy.config(out_dir, **own | changes)


def train(out_dir, trainer=Language, **changes):
    trainer(config(out_dir, **changes)).train()


def resume(out_dir, trainer=Language, **changes):
    train(out_dir, trainer, trainer_mode="train_resume", **changes)


def train_on(ranks, out_dir, trainer=Language, **changes):
    """Or resume, if there is a checkpoint."""
    if ranks == 1:
        resume(out_dir, trainer, **changes)
    else:
        in_group(ranks, resume, out_dir, trainer, **changes)
    return out_dir


def rank():
    return int(os.environ.get("RANK", 0))
