"""Variables and pieces of queries that several dashboards share."""

from promlake.model.fleet import promql
from promlake.model.fleet.promql import Gpus, presence

from .model import result_variable, variable

CLUSTER = variable("cluster", "up", "cluster")
IN_CLUSTER = 'cluster=~"$cluster"'
CLUSTER_GPUS = Gpus(clusters="$cluster")

TEAM = result_variable("team", CLUSTER_GPUS.holdings(), promql.TEAM)
IN_TEAM = f'{IN_CLUSTER}, namespace=~"$team"'
TEAM_GPUS = Gpus(clusters="$cluster", teams="$team")

NODES = f"count(kube_node_info{{{IN_CLUSTER}}})"
# To follow `or`: a count of nothing is 0 where there are GPUs, and no data where none reports.
NO_GPUS = f"0 * count{presence(IN_CLUSTER)}"


def rate(metric: str, matchers: str = IN_CLUSTER) -> str:
    return f"rate({metric}{{{matchers}}}[$__rate_interval])"


def quantile(share: float, histogram: str, by: str, matchers: str = IN_CLUSTER) -> str:
    return f"histogram_quantile({share}, sum by (le, {by}) ({rate(f'{histogram}_bucket', matchers)}))"


def by_team(combine: str, of_holdings: str) -> dict[str, str]:
    return {"{{" + promql.TEAM + "}}": f"{combine} by ({promql.TEAM}) ({of_holdings})"}
