import sys

import pytest

from promlake.common.yaml_source import ConfigError
from promlake.server.configuration import SettingsSource
from tests.query.cluster.support import require_module


def load(**flags):
    return SettingsSource(flags, {}, None).load()


@pytest.mark.parametrize("address", ["local", "head", "head:0", "head:99999", "http://head:8265"])
def test_a_wrong_address_is_refused(address):
    with pytest.raises(ConfigError, match=r"--ray-address.*like ray-head:6379"):
        load(object_store="file:///lake", ray_address=address)


def test_ray_needs_a_bucket():
    require_module("ray")
    with pytest.raises(ConfigError, match="ray_address needs object_store"):
        load(ray_address="head:6379")
    assert load(ray_address="head:6379", object_store="file:///lake").ray_address == "head:6379"


def test_ray_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install '\.\[ray\]'"):
        load(ray_address="head:6379", object_store="file:///lake")
