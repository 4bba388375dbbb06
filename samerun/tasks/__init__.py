"""The built-in tasks. Each has a module of its own, because some need further packages."""
