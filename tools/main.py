"""Train, resume or evaluate a config. The same as `samerun run`, and works without installing this checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from samerun.cli.main import main

    sys.exit(main(["run", *sys.argv[1:]]))
