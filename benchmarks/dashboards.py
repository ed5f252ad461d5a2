"""The requests that Grafana makes for one of the dashboards in grafana/."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .clients import Read, range_read, variable_read

FOLDER = Path(__file__).resolve().parents[1] / "grafana" / "dashboards"

_SCRAPE_SECONDS = 15
_ROUND_STEPS_SECONDS = [
    *(_SCRAPE_SECONDS, 20, 30),
    *(60 * minutes for minutes in (1, 2, 5, 10, 15, 20, 30)),
    *(3600 * hours for hours in (1, 2, 3, 6, 12)),
]


class Dashboard:
    def __init__(self, name: str, start_ms: int, end_ms: int) -> None:
        self._model = json.loads((FOLDER / f"{name}.json").read_text())
        self._start_ms, self._end_ms = start_ms, end_ms
        self._values = {"__range": f"{(end_ms - start_ms) // 1000}s"}

    def load_variables(
        self, look_up: Callable[[Read], Any], chosen: Mapping[str, str] | None = None
    ) -> dict[str, list[str]]:
        """Each one's options. It then takes the chosen value, or else "All", or else its first option."""
        options = {}
        for variable in self._model["templating"]["list"]:
            if variable["type"] == "query":
                name = variable["name"]
                options[name] = self._options(variable, look_up)
                self._values[name] = (
                    (chosen or {}).get(name) or variable.get("allValue") or min(options[name])
                )
        return options

    def _options(self, variable: Mapping[str, Any], look_up: Callable[[Read], Any]) -> list[str]:
        function, _, argument = self._filled(variable["query"]).removesuffix(")").partition("(")
        if function == "label_values":
            selector, _, label = argument.rpartition(", ")
            return look_up(variable_read(label, selector, self._start_ms, self._end_ms))
        data = look_up(Read("query", {"query": argument, "time": self._end_ms / 1000}))
        return [value for series in (data["result"] if data else []) for value in series["metric"].values()]

    def reads(self) -> list[tuple[str, Read]]:
        """Every query, with its panel's type and title."""
        reads, uid = [], self._model["uid"]
        for panel in self._model["panels"]:
            exact = (self._end_ms - self._start_ms) / 1000 / panel.get("maxDataPoints", 1000)
            step = min(reversed(_ROUND_STEPS_SECONDS), key=lambda seconds: abs(seconds - exact))
            self._values["__rate_interval"] = f"{max(step + _SCRAPE_SECONDS, 4 * _SCRAPE_SECONDS)}s"
            self._values |= {"__interval": f"{step}s", "__interval_ms": str(step * 1000)}
            for target in panel["targets"]:
                query = self._filled(target["expr"])
                if target.get("instant"):
                    read = Read("query", {"query": query, "time": self._end_ms / 1000}, uid)
                else:
                    start_ms, end_ms = (ms - ms % (step * 1000) for ms in (self._start_ms, self._end_ms))
                    read = range_read(query, start_ms, end_ms, step, uid)
                reads.append((f"{panel['type']}: {panel['title']}", read))
        return reads

    def _filled(self, text: str) -> str:
        return re.sub(r"\$([a-z_]\w*)", lambda found: self._values[found[1]], text)
