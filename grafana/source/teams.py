from promlake.model.fleet import definition, promql
from promlake.model.fleet.promql import NODE, POD, peak_utilisation, selector, utilisation

from .common import CLUSTER, IN_TEAM, NO_GPUS, TEAM, by_team, rate
from .common import TEAM_GPUS as GPUS
from .model import Json, chart, dashboard, stat, table


def teams() -> Json:
    def total(of_holdings: str) -> str:
        return f"sum({GPUS.shares(of_holdings)}) or {NO_GPUS}"

    def scheduled(condition: str) -> str:
        pods = f'kube_pod_status_scheduled{{{IN_TEAM}, condition="{condition}"}} == 1'
        owners = f"{selector(definition.OWNERS, IN_TEAM)} and on (cluster, namespace, pod) {pods}"
        return f"count by (cluster, namespace, {definition.JOB_LABEL}) ({owners})"

    def network(direction: str) -> Json:
        traffic = rate(f"container_network_{direction}_bytes_total", IN_TEAM)
        title = {"receive": "Network received", "transmit": "Network sent"}[direction]
        return chart(title, {"{{namespace}}": f"sum by (namespace) ({traffic})"}, "Bps", stacked=True)

    held, busy = GPUS.holdings(), GPUS.held(utilisation, "avg")
    long_idle = f"{GPUS.idle(peak_utilisation('30m'))} and {GPUS.idle()}"
    partly_scheduled = f"{scheduled('false')} and {scheduled('true')}"
    panels = [
        stat("GPUs held", total(held), about="Pods that share a GPU, as with MIG, hold equal parts of it."),
        stat("In use", total(f"{busy} > bool 0")),
        stat("Held and idle", total(GPUS.idle()), about="Placeholder pods aside."),
        stat("Held by placeholders", total(f"{held} and on ({promql.EACH_POD}) {GPUS.placeholders()}")),
        stat("Free, in the whole cluster", f"count({GPUS.free()}) or {NO_GPUS}"),
        stat("Partly scheduled jobs", f"count({partly_scheduled}) or {NO_GPUS}", alarming=True),
        chart("GPUs held", by_team("sum", GPUS.shares(held)), stacked=True),
        chart(
            "GPUs used",
            by_team("sum", GPUS.shares(f"{busy} / 100")),
            stacked=True,
            about="Two GPUs that are each half busy count as one.",
        ),
        chart("GPUs held and idle", by_team("sum", GPUS.shares(GPUS.idle())), stacked=True),
        chart(
            "Placeholder pods",
            by_team("count", GPUS.placeholders()),
            stacked=True,
            about="Pods that keep capacity warm: any whose priority class contains `placeholder`.",
        ),
        table(
            "Pods with idle GPUs",
            f"topk(20, sum by (cluster, {promql.TEAM}, {POD}, {NODE}) ({GPUS.shares(long_idle)}))",
            "Idle GPUs",
            about="No use in the last 30 minutes, or since the pod started.",
        ),
        table("Jobs with only some of their pods scheduled", f"topk(20, {partly_scheduled})", "Pods waiting"),
        network("receive"),
        network("transmit"),
    ]
    return dashboard("teams", "Teams", [CLUSTER, TEAM], panels)
