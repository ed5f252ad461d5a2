"""What the console shows of a GPU, as PromQL."""

from . import definition
from .promql import POD, TEAM, Gpus, Reading, field, presence, selector, utilisation

CELSIUS, WATTS = field("DEV_GPU_TEMP"), field("DEV_POWER_USAGE")
XID = field("DEV_XID_ERRORS", within="{} > 0")


def _nvlink_rates(is_hourly: bool) -> list[Reading]:
    """Hourly rollups cannot answer a window shorter than an hour."""
    rate = "rate({}[1h])" if is_hourly else "rate({}[5m])"
    return [field(metric.removeprefix("DCGM_FI_"), within=rate) for metric in definition.NVLINK_ERRORS]


def faults(is_hourly: bool) -> dict[str, list[str]]:
    """Besides XIDs, the worst first. Each expression has a series for each GPU with the fault."""
    return {
        "double-bit ECC errors": [field("DEV_ECC_DBE_VOL_TOTAL", within="{} > 0")()],
        "a failed row remap": [field("DEV_ROW_REMAP_FAILURE", within="{} > 0")()],
        "NVLink errors": [f"{rate()} > 0" for rate in _nvlink_rates(is_hourly)],
    }


def node_charts(cluster: str, node: str, is_hourly: bool) -> dict[str, str]:
    """By title. Each has a line for each GPU, but for the last."""
    gpus = Gpus(clusters=cluster and rf"\Q{cluster}\E", node=node)
    errors = " or ".join(f"({gpus.each(rate)} > 0)" for rate in _nvlink_rates(is_hourly))
    charts = {
        "Utilisation, %": gpus.each(utilisation, "avg"),
        "Temperature, °C": gpus.each(CELSIUS),
        "Power, W": gpus.each(WATTS),
        "SM clock, MHz": gpus.each(field("DEV_SM_CLOCK")),
        "Memory used, MiB": gpus.each(field("DEV_FB_USED"), "sum"),
        "XID shown": gpus.each(XID),
        "NVLink errors a second": errors,
    }
    by_gpu = {title: f"max by (gpu) ({query})" for title, query in charts.items()}
    return by_gpu | {"GPUs or slices held": f"count by ({TEAM}, {POD}) ({gpus.held(presence, 'group')})"}


def examples() -> dict[str, str]:
    """By title. They are for people to read and change, and so keep the labels as they were sent."""
    node = ", ".join(definition.NODE_LABELS)
    card = definition.WHOLE_CARD.series.metric
    by_team = (
        f"avg by ({form.team_label}) "
        f"({selector(definition.Selection(card, form.conditions))} <= {definition.MAX_PERCENT})"
        for form in definition.HOLDER_FORMS
    )
    return {
        "GPU use by team, without MIG": "\nor ".join(by_team),
        "Power drawn by each node, in watts": f"sum by ({node}) (max by ({node}, gpu) ({WATTS()}))",
        "The five hottest GPUs": f"max by ({node}, gpu) ({CELSIUS()})\n"
        f"and topk(5, max by ({node}, gpu) ({CELSIUS()} @ end()))",
        "Targets that are up, by job": "sum by (job) (up)",
    }
