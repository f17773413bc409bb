"""`python -m training` is the `zoo` command."""

import sys

from training.cli import main

sys.exit(main())
