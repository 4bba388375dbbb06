"""The next token."""

from framework.tasks.language_model import LanguageModelTrainer, load_tokenizer

__all__ = ["LanguageModelTrainer", "load_tokenizer"]
