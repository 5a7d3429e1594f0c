"""`python -m minidist.worker --join HOST:PORT`: offers one rank's place on this host to a driver.

This command runs the supervisor. The worker is its child, whose loop is in `cluster/worker_process.py`.
"""

import sys

from minidist.cluster.supervisor import main

if __name__ == "__main__":
    sys.exit(main())
