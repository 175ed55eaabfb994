"""`python -m jaxtraj`."""

import sys

from jaxtraj._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
