import sys

from ppcomo.cli import main

sys.exit(main())
