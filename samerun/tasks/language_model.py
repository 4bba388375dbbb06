"""The next token."""

from framework.tasks.language_model import LanguageModelTrainer, load_tokenizer, target_log_probs

__all__ = ["LanguageModelTrainer", "load_tokenizer", "target_log_probs"]
