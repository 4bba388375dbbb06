"""The subcommands that train a stored run's history again: `fork` and `reproduce`."""

from framework.cli.parser import AddCommand


def add_commands(command: AddCommand) -> None:
    pass
