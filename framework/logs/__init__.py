"""Where log records and `print` go, on each rank."""
