"""A real Ray cluster on loopback, and servers that use it."""

import importlib.util
import re

from benchmarks.ray_cluster import ENVIRONMENT, RayCluster
from benchmarks.service import free_port
from tests.support.requirements import missing
from tests.support.server import Server
from tests.support.waiting import wait_for

_FLAGS = ("--retention", "0", "--enable-admin-api", "--rate-limits-observe-only", "--result-cache-size", "0")


def require_module(name):
    if importlib.util.find_spec(name) is None:
        missing(f"{name} is not installed; the extra `test` has it")


def ray_cluster(port=None, workers=2):
    require_module("ray")
    require_module("obstore")
    return RayCluster(port or free_port(), workers)


def lake_server(directory, name, *flags):
    """All the servers in a directory share a bucket."""
    bucket = ("--object-store", (directory / "bucket").as_uri())
    return Server(directory / name, *_FLAGS, *bucket, *flags, env=ENVIRONMENT)


def on_ray(address, task_samples):
    return ("--ray-address", address, "--ray-min-samples", "0", "--ray-task-samples", task_samples)


def metric(server, name):
    """`name` follows `promlake_ray_`. Without labels, it means the sum over them."""
    values = re.findall(
        rf"^promlake_ray_{re.escape(name)}(?:\{{.*\}})? (\S+)$", server.get("/metrics").text, re.M
    )
    assert values, name
    return sum(map(float, values))


def wait_for_cpus(server, cpus):
    wait_for(lambda: metric(server, "cpus") == cpus)
