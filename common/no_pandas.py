"""Where pandas is installed, Arrow imports it on first use, which costs time and memory for nothing."""

import sys


class _Finder:
    """A None in `sys.modules` would be simpler, but crashes Arrow."""

    @staticmethod
    def find_spec(name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("this process does without pandas", name=name)


def hide_pandas() -> None:
    """Only for a process that is promlake's own."""
    sys.meta_path.insert(0, _Finder)
