"""What the chart makes of its values."""

import re
from datetime import timedelta

import pytest

from promlake.common.units import GIB
from promlake.server.configuration import SettingsSource
from tests.deploy.chart import mount_settings, pod_templates, render, template
from tests.support.requirements import CHECKOUT

CLUSTER = {"cluster": {"enabled": True}, "bucket": {"url": "s3://metrics"}}
ROLE, CLIENT_ID = "arn:aws:iam::123456789012:role/promlake", "00000000-0000-0000-0000-000000000001"


def resources_of(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]["resources"]


def gib(quantity):
    return int(quantity.removesuffix("Gi"))


def disk_gb(claim):
    return gib(claim["spec"]["resources"]["requests"]["storage"]) * GIB / 1e9


def settings_of(objects, workload, pod_name, root):
    """As a server reads them under the pod's memory limit. No bucket is opened."""
    limit = {"PROMLAKE_MEMORY_LIMIT": resources_of(objects[workload])["limits"]["memory"] + "B"}
    return SettingsSource({}, limit, mount_settings(objects, workload, pod_name, root)).load()


def test_the_sizes_are_the_manuals_and_the_series_fit(tmp_path):
    page = (CHECKOUT / "docs/deploy.md").read_text()
    rows = re.findall(r"^\| ([\d,]+) \| (\d+) \| (\d+) GiB \| ([\d.]+) ([GT])B \|$", page, re.M)
    assert rows
    for nodes, cores, memory_gib, disk, unit in rows:
        series = int(nodes.replace(",", "")) * 1000
        objects = render({"series": series, "scrapeInterval": "15s"})
        requests = resources_of(objects["StatefulSet/promlake"])["requests"]
        assert requests == {"cpu": cores, "memory": f"{memory_gib}Gi"}
        wanted_gb = float(disk) * (1000 if unit == "T" else 1)
        assert wanted_gb <= disk_gb(objects["PersistentVolumeClaim/data-promlake-0"]) <= 1.05 * wanted_gb
        settings = settings_of(objects, "StatefulSet/promlake", "promlake-0", tmp_path / nodes)
        assert settings.max_series_in_memory >= 1.5 * series
        assert "retention" not in settings.model_fields_set  # It would delete what a volume kept for longer.


def test_the_disk_follows_the_retention_and_settings_keep_their_values(tmp_path):
    given = {"max_active_series": 40_000_000, "ha_replica_label": "", "enable_admin_api": False}
    given["blocked_reads"] = [{"pattern": "a: <b>", "reason": "no"}]
    objects = render({"series": 7_500_000, "scrapeInterval": "1m", "retention": "1y", "settings": given})
    assert disk_gb(objects["PersistentVolumeClaim/data-promlake-0"]) == pytest.approx(
        2200 * 365 / 30 / 4, 0.01
    )
    settings = settings_of(objects, "StatefulSet/promlake", "promlake-0", tmp_path)
    assert (settings.retention, settings.max_active_series) == (timedelta(days=365), 40_000_000)
    assert not settings.ha_replica_label and settings.blocked_reads[0].reason == "no"


def test_the_largest_cluster_of_the_manual(tmp_path):
    values = {"series": 75_000_000, "scrapeInterval": "15s", "retention": 0, "ray": {"enabled": True}}
    objects = render(CLUSTER | values | {"cluster": {"enabled": True, "writers": 20, "paired": True}}, "gpus")
    writers, queries = "StatefulSet/gpus-promlake-writer", "Deployment/gpus-promlake-query"
    assert resources_of(objects[writers])["requests"] == {"cpu": "4", "memory": "8Gi"}
    assert disk_gb(objects["PersistentVolumeClaim/data-gpus-promlake-writer-19"]) == pytest.approx(100, 0.05)
    assert resources_of(objects[queries])["requests"].items() >= {"cpu": "16", "memory": "32Gi"}.items()
    writer = settings_of(objects, writers, "gpus-promlake-writer-19", tmp_path / "writer")
    assert (writer.writer_group, writer.retention, writer.fleet_rules) == ("pair-9", timedelta(0), False)
    query = settings_of(objects, queries, "any", tmp_path / "query")
    assert (
        query.ray_address == "gpus-promlake-ray-head-svc:6379" and "RayCluster/gpus-promlake-ray" in objects
    )
    assert query.index_cache_size == 16 * GIB


@pytest.mark.parametrize(
    ("bucket", "annotation"),
    [
        ({"url": "s3://metrics", "identity": ROLE}, "eks.amazonaws.com/role-arn"),
        (
            {"url": "az://metrics", "identity": CLIENT_ID, "options": {"account_name": "a"}},
            "azure.workload.identity/client-id",
        ),
        (
            {"url": "gs://metrics", "identity": "a@b.iam.gserviceaccount.com"},
            "iam.gke.io/gcp-service-account",
        ),
    ],
)
def test_workload_identity_needs_no_keys(bucket, annotation, tmp_path):
    objects = render(CLUSTER | {"bucket": bucket, "ray": {"enabled": True}})
    assert objects["ServiceAccount/promlake"]["metadata"]["annotations"] == {annotation: bucket["identity"]}
    pods = list(pod_templates(objects))
    assert {pod["spec"]["serviceAccountName"] for pod in pods} == {"promlake"}
    assert not any("envFrom" in container for pod in pods for container in pod["spec"]["containers"])
    labelled = [pod for pod in pods if pod["metadata"]["labels"].get("azure.workload.identity/use") == "true"]
    assert len(labelled) == (3 if "azure" in annotation else 0)  # Ray's head reads nothing.
    settings = settings_of(objects, "StatefulSet/promlake-writer", "promlake-writer-0", tmp_path)
    assert settings.object_store_instance_credentials == ("gke" in annotation)

    objects = render({"bucket": bucket | {"url": ""}, "backup": {"url": bucket["url"]}})
    assert objects["ServiceAccount/promlake"]["metadata"]["annotations"] == {annotation: bucket["identity"]}
    _, job = pod_templates(objects)
    assert ("azure.workload.identity/use" in job["metadata"]["labels"]) == ("azure" in annotation)
    assert ("INSTANCE_CREDENTIALS" in str(job)) == ("gke" in annotation)


@pytest.mark.parametrize(
    ("values", "causes"),
    [
        (
            {"retension": "90d", "series": "1M", "scrapeInterval": 15, "volume": {"size": "1TB"}}
            | {"bucket": {"url": "metrics"}, "resources": {"limits": {"cpu": 1}}},
            ["retension", "series", "scrapeInterval", "1TB", "bucket", "memory"],
        ),
        (
            {"image": {"repository": ""}, "series": 0, "retention": "0", "stack": {"enabled": False}}
            | {"cluster": {"enabled": True, "writers": 3, "paired": True}, "bucket": {"secret": "keys"}}
            | {"backup": {"restore": True}},
            [
                "image.repository is required",
                "series is required",
                "set volume.size",
                "alerts would go nowhere",
                "cluster.enabled needs bucket.url",
                "an even number",
                "bucket.secret need bucket.url",
                "backup.restore needs",
            ],
        ),
        (
            {"bucket": {"url": "az://metrics", "identity": ROLE, "options": {"account_key": "hidden"}}}
            | {"settings": {"retention": "1d", "log_levle": "debug"}, "series": 30_000_000}
            | {"alertmanager": {"urls": ["http://me:hidden@alertmanager"]}, "ray": {"enabled": True}}
            | {"cluster": {"paired": True}, "retention": 90, "backup": {"url": "az://copies"}},
            [
                "cluster.paired needs cluster.enabled",
                "such as 90d",
                "a client ID for az://",
                "bucket.options.account_name",
                "account_key would put a secret",
                "settings.retention is the chart's",
                "log_levle is not a setting",
                "raise cluster.writers",
                "would put a password",
                "ray.enabled needs",
                "backup.url would lack",
            ],
        ),
    ],
)
def test_mistakes_are_refused_with_their_causes(values, causes):
    refused = template(values)
    said = refused.stderr.partition("Error:")[2]
    assert refused.returncode and [cause for cause in causes if cause not in said] == []
    assert "hidden" not in said
