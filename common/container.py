"""How much memory and how many cores this process may use."""

import os
from pathlib import Path


def container_memory_bytes(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    """The least of the machine's memory and the limits on this process's cgroup and its parents."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for line in _read_text(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers == "":
            root, name = cgroups, "memory.max"
        elif "memory" in controllers.split(","):
            root, name = cgroups / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        texts = (_read_text(root / folder / name).strip() for folder in (group, *group.parents))
        limits += [int(text) for text in texts if text.isdigit()]
    return min(limits)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
