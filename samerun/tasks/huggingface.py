"""Any Hugging Face model that returns a loss."""

from framework.tasks.huggingface import HuggingFaceTrainer

__all__ = ["HuggingFaceTrainer"]
