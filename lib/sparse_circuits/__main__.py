"""`python -m sparse_circuits`, which is also how `torchrun -m` starts the command."""

import sys

from .cli import main

sys.exit(main())
