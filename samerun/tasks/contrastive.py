"""Embeddings, with negatives from the whole batch."""

from framework.tasks.contrastive import ContrastiveTrainer

__all__ = ["ContrastiveTrainer"]
