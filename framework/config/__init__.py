"""From a config module and `--set` values to typed settings."""
