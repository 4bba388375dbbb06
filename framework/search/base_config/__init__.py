"""The config that a search varies."""
