"""`ppcomo dissect`, from a bare checkout."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from ppcomo.cli import main

if __name__ == "__main__":
    sys.exit(main(["dissect", *sys.argv[1:]]))
