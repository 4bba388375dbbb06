"""Hugging Face's models and tokenizers. Its packages are imported when used."""
