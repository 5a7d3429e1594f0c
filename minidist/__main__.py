"""`python -m minidist` is the `minidist` command."""

import sys

from minidist.cli.main import main

sys.exit(main())
