"""Renders the chart, and does for a pod what a kubelet would, as far as a process on loopback allows."""

import base64
import json
import re
import subprocess
import tempfile

import yaml

from tests.support.requirements import CHECKOUT, require_program

CHART = CHECKOUT / "deploy/helm/promlake"
REQUIRED = {"image": {"repository": "registry.example.com/promlake"}, "series": 75_000}


def objects_of(text):
    """By `Kind/name`."""
    documents = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in documents}


def template(values, release="promlake"):
    """The finished `helm template`, which contacts no cluster."""
    command = [require_program("helm"), "template", release, CHART, "--namespace=metrics", "--values=-"]
    with tempfile.TemporaryDirectory() as home:
        return subprocess.run(
            command, input=json.dumps(REQUIRED | values), env={"HOME": home}, capture_output=True, text=True
        )


def render(values, release="promlake"):
    rendered = template({"grafana": {"enabled": False}} | values, release)
    assert rendered.returncode == 0, rendered.stderr
    return objects_of(rendered.stdout)


def pod_templates(objects):
    for each in objects.values():
        if each["kind"] in ("StatefulSet", "Deployment", "Job"):
            yield each["spec"]["template"]
        elif each["kind"] == "CronJob":
            yield each["spec"]["jobTemplate"]["spec"]["template"]
        elif each["kind"] == "RayCluster":
            for group in (each["spec"]["headGroupSpec"], *each["spec"]["workerGroupSpecs"]):
                yield group["template"]


def selects(labels, template):
    return labels.items() <= template["metadata"]["labels"].items()


def files_of(held):
    """Of a ConfigMap or a Secret."""
    data = held.get("data", {})
    return {key: base64.b64decode(data[key]).decode() for key in data} if held["kind"] == "Secret" else data


def secret_value(objects, reference):
    return files_of(objects[f"Secret/{reference['name']}"])[reference["key"]]


def replaced(text, replacements):
    for old, new in replacements.items():
        text = text.replace(old, new)
    return text


def mount_settings(objects, workload, pod_name, root, addresses=None):
    """Writes the pod's mounts under `root`, and returns the file that its arguments name.

    In the files, paths are moved under `root`, and each key of `addresses` is replaced by its value.
    """
    pod = objects[workload]["spec"]["template"]["spec"]
    container, volumes = pod["containers"][0], {volume["name"]: volume for volume in pod["volumes"]}
    moves = {"/etc/": f"{root}/etc/"} | (addresses or {})
    for mount in container["volumeMounts"]:
        match volumes.get(mount["name"]):
            case {"configMap": {"name": name}}:
                files = files_of(objects[f"ConfigMap/{name}"])
            case {"secret": {"secretName": name}}:
                files = files_of(objects[f"Secret/{name}"])
            case _:
                continue
        (folder := root / mount["mountPath"].lstrip("/")).mkdir(parents=True)
        for name, text in files.items():
            (folder / name).write_text(replaced(text, moves))
    own_name = {"fieldRef": {"fieldPath": "metadata.name"}}
    variables = {
        each["name"]: pod_name for each in container.get("env", []) if each.get("valueFrom") == own_name
    }
    *command, path = container["args"]
    assert command == ["serve", "--config"]
    return root / re.sub(r"\$\((\w+)\)", lambda name: variables[name[1]], path).lstrip("/")
