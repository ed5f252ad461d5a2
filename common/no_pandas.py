"""Keeps pandas out of promlake's own processes, none of which uses it.

Wherever pandas is installed, as it is beside Ray Data, Arrow imports it at the first `pa.array` of a list,
and has no switch for that. The import was measured at 0.28 CPU-seconds and 48 MiB. A server would hold that
memory for good, and SQL, which forks a process for each query, would pay both every time.
"""

import sys


class _RefusePandas:
    """Python asks each entry of `sys.meta_path` in turn for a module. None means "ask the next"."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this process does without pandas", name=name)


def hide_pandas() -> None:
    """Make `import pandas` fail as if it were not installed. Never call this in a user's process.

    The usual way, `sys.modules["pandas"] = None`, crashes Arrow.
    """
    sys.meta_path.insert(0, _RefusePandas)
