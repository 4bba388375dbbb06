"""Train, resume or evaluate a config. The same as `samerun run`."""

import sys

from samerun.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
