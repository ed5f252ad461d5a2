"""The chart on a real API server, where no pod runs, and its settings in real processes."""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from string import Template
from urllib.parse import urlsplit

import pytest
import yaml

from benchmarks.service import free_port
from promlake.common.units import now_ms
from tests.deploy.chart import (
    CHART,
    REQUIRED,
    files_of,
    mount_settings,
    objects_of,
    pod_templates,
    replaced,
    secret_value,
    selects,
)
from tests.server.test_documents import image_settings
from tests.support.forking import run_promlake
from tests.support.kubernetes import ApiServer, Etcd
from tests.support.peers import Alertmanager, Minio, PrometheusAgent
from tests.support.remote_write import write
from tests.support.requirements import CHECKOUT
from tests.support.server import Server
from tests.support.waiting import wait_for

KUSTOMIZED = Path(__file__).parent / "fixtures"


def created(api, path, name, labels=None, params=None, **fields):
    reply = api.post(path, json={"metadata": {"name": name, "labels": labels}, **fields}, params=params)
    assert reply.status_code == 201, reply.text
    return reply.json()


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """The operators' kinds are declared, but without their schemas."""
    folder = tmp_path_factory.mktemp("kubernetes")
    with Etcd(folder / "etcd") as etcd, ApiServer(folder / "api", etcd) as api:
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        for kind, group in {"ServiceMonitor": "monitoring.coreos.com", "RayCluster": "ray.io"}.items():
            plural, version = f"{kind.lower()}s", {"name": "v1", "served": True, "storage": True}
            spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
            spec["versions"] = [version | {"schema": schema}]
            created(
                api, "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", f"{plural}.{group}", spec=spec
            )
            wait_for(lambda: api.get(f"/apis/{group}/v1").is_success)  # noqa: B023
        classes = "/apis/storage.k8s.io/v1/storageclasses"
        created(api, classes, "disks", provisioner="example.com/none", allowVolumeExpansion=True)
        yield api


class Namespace:
    """At the `restricted` level."""

    def __init__(self, api, name):
        self.api, self.name, self.path = api, name, f"/api/v1/namespaces/{name}"
        created(api, "/api/v1/namespaces", name, {"pod-security.kubernetes.io/enforce": "restricted"})

    def helm(self, verb, values, *flags, check=True):
        arguments = [verb, "promlake", CHART, "--namespace", self.name, "--values=-", "--output=json", *flags]
        return self.api.helm(*arguments, stdin=json.dumps(REQUIRED | values), check=check)

    def release(self, verb, values, *flags):
        """Its objects, and the values that its notes give for kube-prometheus-stack."""
        release = json.loads(self.helm(verb, values, *flags).stdout)
        objects = objects_of(release["manifest"])
        for template in pod_templates(objects):
            assert (reply := self.admit(template["spec"])).status_code == 201, reply.text
        return objects, yaml.safe_load(release["info"]["notes"])

    def admit(self, spec):
        """With the volume that a StatefulSet's controller adds."""
        claimed = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
        volumes = {volume["name"]: volume for volume in [claimed, *spec.get("volumes", [])]}
        pod = {"metadata": {"name": "pod"}, "spec": spec | {"volumes": list(volumes.values())}}
        return self.api.post(f"{self.path}/pods?dryRun=All&fieldValidation=Strict", json=pod)

    def claims(self):
        """The identity and the size of each that is not being deleted."""
        return {
            claim["metadata"]["name"]: (
                claim["metadata"]["uid"],
                claim["spec"]["resources"]["requests"]["storage"],
            )
            for claim in self.api.get(f"{self.path}/persistentvolumeclaims").json()["items"]
            if "deletionTimestamp" not in claim["metadata"]
        }

    def bind(self, name):
        """Only a bound claim can grow."""
        patch = ["--subresource=status", '--patch={"status": {"phase": "Bound"}}']
        self.api.kubectl("patch", "persistentvolumeclaim", name, "--namespace", self.name, *patch)


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def pod_process(objects, workload, name, folder, addresses, **options):
    """It listens at the address that stands for its name in the cluster, if `addresses` has one."""
    config = mount_settings(objects, workload, name, folder / name, addresses)
    settings = yaml.safe_load(config.read_text())
    assert ".svc" not in str(settings | {"external_url": ""})
    server = Server(folder / name / "data", "--config", config, **options)
    server.url = settings.get("advertise_url")
    return server


def stack_prometheus(objects, stack_values, folder, addresses, targets):
    """What the Operator makes of the pasted values and of the ServiceMonitor, but quicker."""

    def authorization(holder):
        return {"credentials": secret_value(objects, holder["authorization"]["credentials"])}

    def in_snake_case(rule):
        return {re.sub("[A-Z]", lambda big: f"_{big[0].lower()}", key): value for key, value in rule.items()}

    monitor = objects["ServiceMonitor/promlake"]["spec"]
    services = [each for each in objects.values() if each["kind"] == "Service"]
    [service] = [each for each in services if selects(monitor["selector"]["matchLabels"], each)]
    [endpoint], [port] = monitor["endpoints"], service["spec"]["ports"]
    assert endpoint["port"] == port["name"]
    assert all(selects(service["spec"]["selector"], pod) for pod in pod_templates(objects))
    job = {
        "job_name": service["metadata"]["labels"][monitor["jobLabel"]],
        "authorization": authorization(endpoint),
        "static_configs": [{"targets": [urlsplit(target.url).netloc for target in targets]}],
    }
    remote_write = [
        {
            "url": replaced(entry["url"], addresses),
            "authorization": authorization(entry),
            "write_relabel_configs": list(map(in_snake_case, entry.get("writeRelabelConfigs", []))),
            "queue_config": {"batch_send_deadline": "200ms"},
        }
        for entry in stack_values["prometheus"]["prometheusSpec"]["remoteWrite"]
    ]
    assert {urlsplit(entry["url"]).hostname for entry in remote_write} == {"127.0.0.1"}
    scraping = {"scrape_interval": "1s", "external_labels": {"prometheus_replica": "prometheus-0"}}
    if not stack_values["prometheus"]["prometheusSpec"].get("prometheusExternalLabelNameClear"):
        scraping["external_labels"]["prometheus"] = "monitoring/stack"
    other_job = job | {
        "job_name": "other",
        "static_configs": [{"targets": [urlsplit(targets[0].url).netloc]}],
    }
    config = {"global": scraping, "scrape_configs": [job, other_job], "remote_write": remote_write}
    return PrometheusAgent(folder / "prometheus", config=config)


def grafana_access(objects, stack_values):
    """The data source's URL and headers, once Grafana has filled in its variables."""
    [text] = objects["ConfigMap/promlake-datasource"]["data"].values()
    sources = stack_values["grafana"]["envValueFrom"]
    variables = {name: secret_value(objects, source["secretKeyRef"]) for name, source in sources.items()}
    [source] = yaml.safe_load(Template(text).substitute(variables))["datasources"]
    assert source["jsonData"]["incrementalQuerying"] is False
    return source["url"], {
        source["jsonData"]["httpHeaderName1"]: source["secureJsonData"]["httpHeaderValue1"]
    }


def quick_rules(*rules):
    return {"groups": [{"name": "quick", "interval": "1s", "query_offset": "0s", "rules": list(rules)}]}


def test_the_single_server_is_scraped_read_and_alerts(api, tmp_path):
    rule = {"alert": "Scraped", "expr": 'up{job="promlake"}', "annotations": {"job": "{{ $labels.job }}"}}
    values = {
        "externalUrl": "https://lake.example.com",
        "rules": {"files": {"own": yaml.dump(quick_rules(rule))}},
    }
    namespace = Namespace(api, "single")
    objects, stack_values = namespace.release("install", values)
    [pod] = pod_templates(objects)
    assert "violates PodSecurity" in namespace.admit(pod["spec"] | {"securityContext": {}}).text
    assert selects(objects["Service/promlake"]["spec"]["selector"], pod)
    assert selects(objects["PodDisruptionBudget/promlake-server"]["spec"]["selector"]["matchLabels"], pod)
    assert selects(objects["NetworkPolicy/promlake"]["spec"]["podSelector"]["matchLabels"], pod)
    for path in (CHECKOUT / "grafana/dashboards").iterdir():
        held = api.get(f"{namespace.path}/configmaps/promlake-dashboard-{path.stem}").json()
        assert list(map(json.loads, held["data"].values())) == [json.loads(path.read_text())]

    [container], image = pod["spec"]["containers"], image_settings()
    assert {"name": "data", "mountPath": str(image.data_dir)} in container["volumeMounts"]
    assert image.listen == f":{container['ports'][0]['containerPort']}"
    assert pod["spec"]["terminationGracePeriodSeconds"] > image.shutdown_timeout.total_seconds()

    url, headers = grafana_access(objects, stack_values)
    config = {"route": {"receiver": "none"}, "receivers": [{"name": "none"}]}
    with ExitStack() as running:
        alertmanager = running.enter_context(Alertmanager(tmp_path / "alertmanager", config=config))
        addresses = {"http://alertmanager-operated.single.svc:9093": alertmanager.url}
        server = pod_process(
            objects, "StatefulSet/promlake", "promlake-0", tmp_path, addresses, headers=headers
        )
        running.enter_context(server)
        running.enter_context(stack_prometheus(objects, stack_values, tmp_path, {url: server.url}, [server]))
        [alert] = wait_for(lambda: alertmanager.get("/api/v2/alerts?filter=alertname=Scraped").json())
        assert alert["generatorURL"].startswith("https://lake.example.com/graph?")
        assert alert["annotations"] == {"job": "promlake"} and "prometheus_replica" not in alert["labels"]
        assert "PromlakeDiskFillingUp" in server.get("/api/v1/rules").text
        assert server.query('promlake_build_info{prometheus=""}')["result"]  # As an import would have it.
        stranger = {"Authorization": ""}
        assert server.get("/metrics", headers=stranger).status_code == 401
        for probe in ("livenessProbe", "readinessProbe"):
            assert server.get(container[probe]["httpGet"]["path"], headers=stranger).status_code == 200


def test_the_cluster_shares_the_series_and_alerts_on_a_dead_writer(api, tmp_path):
    def dead_writers():
        alerts = query.data("/api/v1/alerts")["alerts"]
        firing = [alert["labels"] for alert in alerts if alert["state"] == "firing"]
        return [labels["writer"] for labels in firing if labels["job"] == "promlake"]

    def names_in(server):
        reply = server.get("/api/v1/label/__name__/values", {"match[]": '{job="other"}'})
        return set(reply.json()["data"])

    [group] = yaml.safe_load((CHECKOUT / "rules/fleet/promlake-cluster.yaml").read_text())["groups"]
    down = [rule | {"for": "1s"} for rule in group["rules"] if rule["alert"] == "PromlakeWriterDown"]
    names = ["promlake-writer-0", "promlake-writer-1"]
    addresses = {f"{name}.promlake-writer.cluster.svc:9201": f"127.0.0.1:{free_port()}" for name in names}
    with ExitStack() as running:
        s3 = running.enter_context(Minio(tmp_path / "minio"))
        config = {"route": {"receiver": "none"}, "receivers": [{"name": "none"}]}
        alertmanager = running.enter_context(Alertmanager(tmp_path / "alertmanager", config=config))
        values = {
            "cluster": {"enabled": True},
            "bucket": {"url": s3.bucket_url(), "options": {"endpoint": s3.url}, "secret": "keys"},
            "rules": {"fleet": False, "files": {"own": quick_rules(*down)}},
            "alertmanager": {"urls": [alertmanager.url]},
        }
        objects, stack_values = Namespace(api, "cluster").release("install", values)
        served = [
            selects(objects["Service/promlake"]["spec"]["selector"], pod) for pod in pod_templates(objects)
        ]
        assert served == [True, False]  # The query nodes, and not the writers.
        for pod in pod_templates(objects):
            assert pod["spec"]["containers"][0]["envFrom"] == [{"secretRef": {"name": "keys"}}]
        keys = {name: value for name, value in s3.client_environment.items() if "KEY" in name}
        options = {"env": keys, "headers": grafana_access(objects, stack_values)[1]}
        pods = [
            *(("StatefulSet/promlake-writer", name) for name in names),
            ("Deployment/promlake-query", "query"),
        ]
        *writers, query = (
            running.enter_context(pod_process(objects, *pod, tmp_path, addresses, **options)) for pod in pods
        )
        agents = bearer(files_of(objects["Secret/promlake-tokens"])["agents.token"])
        for name, writer in zip(names, writers, strict=True):
            write(writer.url, [({"__name__": "sent", "to": name}, [(now_ms(), 1)])], extra_headers=agents)
        assert query.query("sum(sent)")["result"][0]["value"][1] == "2"

        running.enter_context(stack_prometheus(objects, stack_values, tmp_path, addresses, [query]))
        own_scrape = 'promlake_writer_up{job="promlake"}'  # One writer also gets the other job's copy.
        wait_for(lambda: all(len(writer.query(own_scrape)["result"]) == 2 for writer in writers))
        scraped = set(re.findall(r"^\w+", query.get("/metrics").text, re.M))
        wait_for(lambda: names_in(query) >= scraped)
        first, second = map(names_in, writers)
        assert first and second and not first & second
        assert "__tmp_shard" not in query.get("/api/v1/labels").text
        writers[0].kill()
        assert wait_for(dead_writers) == ["promlake-writer-0"]
        wait_for(lambda: alertmanager.get("/api/v2/alerts").json())


def test_the_jobs_back_up_a_running_server_and_restore_it(api, tmp_path):
    def run(pod, directory):
        [container], [volume] = pod["spec"]["containers"], pod["spec"]["volumes"]
        assert [volume["persistentVolumeClaim"]["claimName"]] == list(namespace.claims())
        assert container["volumeMounts"] == [{"name": "data", "mountPath": str(image_settings().data_dir)}]
        assert container["envFrom"] == [{"secretRef": {"name": "keys"}}]
        env = {name: value for name, value in s3.client_environment.items() if "KEY" in name}
        env |= {each["name"]: each["value"] for each in container["env"]}
        finished = run_promlake(*container["args"], env=env | {"PROMLAKE_DATA_DIR": str(directory)})
        assert finished.returncode == 0, finished.stderr

    namespace = Namespace(api, "backups")
    with Minio(tmp_path / "minio") as s3:
        values = {
            "bucket": {"options": {"endpoint": s3.url}, "secret": "keys"},
            "grafana": {"enabled": False},
        }
        values["backup"] = {"url": s3.bucket_url()}
        objects, _ = namespace.release("install", values)
        pod, job = pod_templates(objects)
        [[beside]] = job["spec"]["affinity"]["podAffinity"].values()
        assert selects(beside["labelSelector"]["matchLabels"], pod)
        assert not selects(objects["Service/promlake-metrics"]["spec"]["selector"], job)
        with Server(tmp_path / "lost") as server:
            write(server.url, [({"__name__": "kept"}, [(now_ms(), 7)])])
            run(job, tmp_path / "lost")

        objects, _ = namespace.release("upgrade", values, "--set=backup.restore=true")
        assert objects["StatefulSet/promlake"]["spec"]["replicas"] == 0
        _, job = pod_templates(objects)
        run(job, tmp_path / "new")
    with Server(tmp_path / "new") as server:
        assert server.query("kept")["result"][0]["value"][1] == "7"


def test_upgrades_grow_the_volume_and_keep_it_and_the_tokens(api):
    namespace, stack = Namespace(api, "growing"), Namespace(api, "monitoring")
    values = {"volume": {"storageClass": "disks"}, "stack": {"namespace": "monitoring"}}
    values["grafana"] = {"enabled": False}
    first, _ = namespace.release("install", values)
    namespace.bind("data-promlake-0")
    [(identity, size)] = namespace.claims().values()
    assert size == "14Gi"
    grown, _ = namespace.release("upgrade", values | {"series": 7_500_000, "retention": "90d"})
    assert namespace.claims() == {"data-promlake-0": (identity, "3081Gi")}
    before, after = (next(pod_templates(objects))["metadata"]["annotations"] for objects in (first, grown))
    assert before != after  # So the pod restarts with its new settings.
    namespace.release("upgrade", values)
    tokens, copied = (
        files_of(api.get(f"{each.path}/secrets/promlake-tokens").json()) for each in (namespace, stack)
    )
    assert copied == files_of(first["Secret/promlake-tokens"]) and set(copied) == {
        "agents.token",
        "grafana.token",
    }
    api.helm("uninstall", "promlake", "--namespace", namespace.name)
    assert namespace.claims() == {"data-promlake-0": (identity, "3081Gi")}
    assert files_of(api.get(f"{namespace.path}/secrets/promlake-tokens").json()) == tokens


@pytest.mark.parametrize(
    ("folder", "values"),
    [
        ("kubernetes", {}),
        (
            "kubernetes-ray",
            {
                "cluster": {"enabled": True},
                "ray": {"enabled": True},
                "bucket": {"url": "s3://a", "secret": "keys"},
            },
        ),
    ],
)
def test_the_documented_step_from_kustomize_keeps_the_volumes(api, folder, values):
    namespace, text = Namespace(api, folder), (KUSTOMIZED / f"{folder}.yaml").read_text()
    api.kubectl("apply", "--namespace", folder, "--filename=-", stdin=text)
    [old] = [each for each in objects_of(text).values() if each["kind"] == "StatefulSet"]
    name, [claim] = old["metadata"]["name"], old["spec"]["volumeClaimTemplates"]
    for ordinal in range(old["spec"]["replicas"]):
        labels, controller = (
            old["spec"]["selector"]["matchLabels"],
            {"fieldManager": "kube-controller-manager"},
        )
        path, spec = f"{namespace.path}/persistentvolumeclaims", claim["spec"] | {"storageClassName": "disks"}
        created(api, path, f"data-{name}-{ordinal}", labels, controller, spec=spec)
        namespace.bind(f"data-{name}-{ordinal}")
    before = namespace.claims()
    keys = ["auth.yaml", "agents.token", "grafana.token", "cluster.token", "ray.token"]
    secret = created(api, f"{namespace.path}/secrets", "promlake-auth", stringData=dict.fromkeys(keys, "a"))

    page = (CHECKOUT / "docs/deploy.md").read_text().replace("\\\n", "")
    delete, install = re.search(
        r"^kubectl (delete .*)\nhelm install promlake \S+ -f \S+ (.*)", page, re.M
    ).groups()
    values = values | {"grafana": {"enabled": False}}
    namespace.helm("install", values, *install.split(), "--dry-run=server")
    api.kubectl(*delete.split(), "--namespace", folder)
    if "ray" in values:
        api.kubectl(*re.search("`kubectl (delete raycluster .*?)`", page)[1].split(), "--namespace", folder)
    objects, _ = namespace.release("install", values, *install.split())
    assert namespace.claims() == before
    assert objects[f"StatefulSet/{name}"]["spec"]["volumeClaimTemplates"][0]["metadata"]["name"] == "data"
    assert api.get(f"{namespace.path}/secrets/promlake-auth").json() == secret
    assert "Secret/promlake-tokens" not in objects

    namespace.helm("upgrade", {"volume": {"size": "1Ti"}}, "--reuse-values")
    assert namespace.claims() == {name: (identity, "1Ti") for name, (identity, _) in before.items()}


def test_a_secret_that_lacks_a_token_is_refused(api):
    namespace = Namespace(api, "lacking")
    created(api, f"{namespace.path}/secrets", "own", stringData={"auth.yaml": "a", "agents.token": "a"})
    refused = namespace.helm("install", {"auth": {"existingSecret": "own"}}, check=False)
    assert "the Secret own lacks grafana.token" in refused.stderr and not namespace.claims()
