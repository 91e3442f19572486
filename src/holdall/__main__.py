"""`python -m holdall` is the `holdall` command."""

import sys

from holdall.cli import main

sys.exit(main())
