"""promlake beside Prometheus and VictoriaMetrics. docs/benchmarks.md has the method and the figures.

A simulated node has 449 series from the node exporter, 241 from the kubelet (204 of them buckets), 219 from
dcgm-exporter, 72 from cAdvisor and 46 from kube-state-metrics. Three API servers and three etcd members add
1,212. Values are counters with noisy rates, gauges that wander, constants and log-normal latencies, each at
its exporter's resolution. Every target has its own place in the interval, one scrape in 64 is some
milliseconds late, and cAdvisor's times vary by up to a second. Most jobs last one to six hours, and a
replaced pod ends a quarter of its node's series with stale markers.

Live requests have one sample for each series. History is preloaded with 20, and is not timed.
"""
