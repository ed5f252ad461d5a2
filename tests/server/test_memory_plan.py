import pytest

from promlake.common.container import container_memory_bytes
from promlake.common.units import GIB, MIB
from promlake.common.yaml_source import ConfigError
from promlake.query.guard.lanes import Lane, Lanes, Size
from promlake.server.configuration import SettingsSource
from promlake.server.memory_plan import SIZED_SETTINGS
from promlake.server.settings import Settings

RELABELLING = ["{action: labeldrop, regex: pod}"]


def load(**flags):
    return SettingsSource(flags).load()


def sizes_of(settings):
    return {name: getattr(settings, name) for name in SIZED_SETTINGS}


def test_the_default_limit_is_the_containers():
    assert load().memory_limit == load(memory_limit="0").memory_limit == container_memory_bytes()


@pytest.mark.parametrize("limit_gib", [8, 24, 1024])
def test_a_large_machine_gives_more_to_reads_and_series_alone(limit_gib):
    reads = {"read_memory": limit_gib * GIB // 4, "max_query_memory": limit_gib * GIB // 8}
    assert sizes_of(load(memory_limit=f"{limit_gib}GiB")) == sizes_of(Settings()) | reads


@pytest.mark.parametrize(("limit", "series"), [("512MiB", 200_000), ("1GiB", 1_100_000), ("4GiB", 8_500_000)])
def test_the_fleets_that_a_limit_admits(limit, series):
    assert series < load(memory_limit=limit).max_series_in_memory < 2 * series


def test_a_full_fleet_fits_4_gib_with_relabelling_and_needs_more_from_an_ha_pair():
    assert load(memory_limit="4GiB", write_relabel_configs=RELABELLING).max_series_in_memory > 7_700_000
    small, large = (load(memory_limit=limit, ha_replica_label="replica") for limit in ("4GiB", "6GiB"))
    assert small.max_series_in_memory < 7_700_000 < large.max_series_in_memory


@pytest.mark.parametrize("role", ["writer", "query"])
def test_the_least_limit_fits_whatever_is_turned_on(role):
    bucket = {"role": role, "object_store": "file:///bucket"}
    settings = load(memory_limit="512MiB", write_relabel_configs=RELABELLING, ha_replica_label="r", **bucket)
    assert settings.read_memory >= 32 * MIB


def test_series_take_memory_from_reads_and_give_it_back():
    settings = load(memory_limit="4GiB")
    crowded = settings.fitted_to_memory(settings.max_series_in_memory)
    assert (settings.read_memory, crowded.read_memory, crowded.max_query_memory) == (GIB, GIB / 4, GIB / 8)
    assert crowded.fitted_to_memory(0) == settings


@pytest.mark.parametrize(("limit", "processes"), [("512MiB", 1), ("1GiB", 1), ("4GiB", 2), ("24GiB", 6)])
def test_no_more_sql_runs_at_once_than_fits_at_its_largest(limit, processes):
    lanes = Lanes(load(memory_limit=limit, max_concurrent_reads="64"), is_remote=False)
    assert lanes.queues[Lane.SQL, Size.LARGE].max_running == processes


def test_a_given_size_holds_and_leaves_less_for_series():
    given = {"read_memory": "2GiB", "result_cache_size": "0", "sql_max_memory": "3GiB", "head_samples": "5"}
    settings = load(memory_limit="4GiB", max_query_memory="0", **given).fitted_to_memory(10**7)
    assert [getattr(settings, name) for name in given] == [2 * GIB, 0, 3 * GIB, 5]
    assert settings.max_query_memory == GIB
    assert settings.max_series_in_memory < load(memory_limit="4GiB").max_series_in_memory


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"memory_limit": "300MiB"}, "memory_limit.* is 300MiB, and the server needs at least 512MiB"),
        ({"read_memory": "1GiB"}, "more than memory_limit, which is 1GiB: .*leave out read_memory$"),
        ({"sample_cache_size": "2GiB"}, "sample_cache_size 2GiB, .*leave out sample_cache_size$"),
        ({"head_samples": "28000000"}, "the head 1GiB, .*leave out head_samples$"),
    ],
)
def test_what_cannot_fit_is_refused(flags, message):
    with pytest.raises(ConfigError, match=message):
        load(**{"memory_limit": "1GiB", **flags})
