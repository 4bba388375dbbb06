"""From a config file to processes, each of which runs the same worker."""
