import os

from hypothesis import HealthCheck, settings

from tests.support.demo import demo, demo_data  # noqa: F401

# The same examples on every run, and no verdict that depends on the machine's speed.
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")

# The developer's own settings, credentials and proxies must not reach the servers under test.
for name in list(os.environ):
    if name.startswith(("PROMLAKE_", "AWS_", "AZURE_", "GOOGLE_")) or name.lower() in (
        "http_proxy",
        "https_proxy",
        "all_proxy",
    ):
        del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
# Hundreds of servers start, and each would compile the sources anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Started last, one of these would run on alone at the end.
_SLOW_FOLDERS = (
    "differential",
    "cluster",
    "benchmarks",
    "bucket",
    "sql",
    "rules",
    "ingest",
    "console",
    "server",
)


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(_SLOW_FOLDERS)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))
