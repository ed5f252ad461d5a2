import psutil
import pytest

from promlake.common.container import container_memory_bytes


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "1000\n"}),
        (
            "0::/pod/app\n",
            {"pod/app/memory.max": "max\n", "pod/memory.max": "1000\n", "other/memory.max": "5"},
        ),
        ("2:cpu:/a\n1:memory:/docker/hidden\n", {"memory/memory.limit_in_bytes": "1000\n"}),
    ],
)
def test_the_tightest_limit_on_the_process_counts(tmp_path, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert container_memory_bytes(tmp_path, tmp_path / "membership") == 1000


def test_without_cgroups_it_is_the_machines_memory(tmp_path):
    assert container_memory_bytes(tmp_path, tmp_path / "absent") == psutil.virtual_memory().total
