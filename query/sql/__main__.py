"""How the server starts a SQL worker."""

import sys

from promlake.common.no_pandas import hide_pandas

if __name__ == "__main__":
    hide_pandas()  # Before anything uses Arrow.
    from .worker import main

    main(*sys.argv[1:])
