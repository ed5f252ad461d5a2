from promlake.common.units import HOUR_MS
from promlake.model.fleet import definition, promql
from promlake.model.fleet.promql import NODE, POD, peak_utilisation, selector, utilisation

from .common import CLUSTER, IN_TEAM, NO_GPUS, TEAM, by_team, rate
from .common import TEAM_GPUS as GPUS
from .model import Json, chart, dashboard, stat, table


def teams() -> Json:
    def total(of_shares: str) -> str:
        return f"sum({GPUS.in_gpus(of_shares)}) or {NO_GPUS}"

    def over_time(state: str, of_shares: str, about: str = "") -> list[Json]:
        [(legend, gpus)] = by_team("sum", GPUS.in_gpus(of_shares)).items()
        hours = f"sum_over_time({gpus}[$__range:$__interval]) * $__interval_ms / {HOUR_MS}"
        area = "The area under the chart, so an estimate if its steps are longer than the scrape interval."
        return [
            chart(f"GPUs {state}", {legend: gpus}, stacked=True, about=about),
            table(f"GPU-hours {state}", hours, "GPU-hours", about=area),
        ]

    def scheduled(condition: str) -> str:
        pods = f'kube_pod_status_scheduled{{{IN_TEAM}, condition="{condition}"}} == 1'
        owners = f"{selector(definition.OWNERS, IN_TEAM)} and on (cluster, namespace, pod) {pods}"
        return f"count by (cluster, namespace, {definition.JOB_LABEL}) ({owners})"

    def network(direction: str) -> Json:
        traffic = rate(f"container_network_{direction}_bytes_total", IN_TEAM)
        title = {"receive": "Network received", "transmit": "Network sent"}[direction]
        return chart(title, {"{{namespace}}": f"sum by (namespace) ({traffic})"}, "Bps", stacked=True)

    held, busy = GPUS.holdings(), GPUS.held(utilisation)
    long_idle = f"{GPUS.idle(peak_utilisation('30m'))} and {GPUS.idle()}"
    partly_scheduled = f"{scheduled('false')} and {scheduled('true')}"
    panels = [
        stat("GPUs held", total(held), about="A card's MIG slices count as equal parts of it."),
        stat("In use", total(f"{busy} > bool 0")),
        stat("Held and idle", total(GPUS.idle()), about="Placeholder pods aside."),
        stat("Held by placeholders", total(f"{held} and on ({promql.EACH_POD}) {GPUS.placeholders()}")),
        stat("Free, in the whole cluster", total(GPUS.free())),
        stat("Partly scheduled jobs", f"count({partly_scheduled}) or {NO_GPUS}", alarming=True),
        *over_time("held", held),
        *over_time("used", f"{busy} / 100", "Two GPUs that are each half busy count as one."),
        *over_time("held and idle", GPUS.idle()),
        chart(
            "Placeholder pods",
            by_team("count", GPUS.placeholders()),
            stacked=True,
            about="Pods that keep capacity warm: any whose priority class contains `placeholder`.",
        ),
        table(
            "Pods with idle GPUs",
            f"topk(20, sum by (cluster, {promql.TEAM}, {POD}, {NODE}) ({GPUS.in_gpus(long_idle)}))",
            "Idle GPUs",
            about="No use in the last 30 minutes, or since the pod started.",
        ),
        table("Jobs with only some of their pods scheduled", f"topk(20, {partly_scheduled})", "Pods waiting"),
        network("receive"),
        network("transmit"),
    ]
    # Its joins cost seconds on a large fleet, and nobody watches it by the second.
    return dashboard("teams", "Teams", [CLUSTER, TEAM], panels) | {"refresh": "5m"}
