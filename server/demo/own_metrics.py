"""Scrapes promlake itself, as the demo has no Prometheus to do it."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from .fleet import EncodedRequest
from .wire import samples_body


def scrape_own_metrics(url: str, time_ms: int) -> EncodedRequest:
    """Its /metrics and `up`, as a request. A scrape that fails has only `up`."""
    target = {"cluster": "demo", "job": "promlake", "instance": url.partition("://")[2]}
    try:
        # The demo serves plain HTTP, so there is no certificate to verify.
        text = httpx.get(f"{url}/metrics", trust_env=False, verify=False).raise_for_status().text
    except httpx.HTTPError:
        text = ""
    samples = [({"__name__": "up"} | target, [(time_ms, float(bool(text)))])]
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            # As in Prometheus, the target's labels win, and the sample's own are renamed.
            own = {
                f"exported_{name}" if name in target else name: value for name, value in sample.labels.items()
            }
            samples.append(({"__name__": sample.name} | own | target, [(time_ms, sample.value)]))
    return EncodedRequest(samples_body(samples), len(samples))
