"""Measured figures and their targets, saved as one JSON file for each scenario."""

from pathlib import Path

from pydantic import BaseModel

PEERS = ("Prometheus", "VictoriaMetrics")
SERVERS = ("promlake", *PEERS)
BASELINE = "baseline"
BETTER_PEER = "the better peer"


class Target(BaseModel, frozen=True):
    """A bound on promlake's figure: `limit` times a peer's, or `limit` itself."""

    limit: float
    of: str | None = None


class Figure(BaseModel, frozen=True):
    name: str
    unit: str = ""
    targets: tuple[Target, ...] = ()
    higher_is_better: bool = False


def figure(name: str, unit: str = "", *targets: float | tuple[float, str], higher: bool = False) -> Figure:
    """A target is a number, or a factor and a peer."""
    bounds = (Target(limit=t[0], of=t[1]) if isinstance(t, tuple) else Target(limit=t) for t in targets)
    return Figure(name=name, unit=unit, targets=tuple(bounds), higher_is_better=higher)


class ServerResult(BaseModel):
    version: str = ""
    machine: str = ""
    date: str = ""
    size: str = "full"
    parameters: dict[str, float] = {}
    values: dict[str, float] = {}
    notes: list[str] = []
    failed: bool = False


class ScenarioResult(BaseModel):
    format_version: int = 1
    scenario: str
    figures: dict[str, Figure] = {}
    servers: dict[str, ServerResult] = {}

    @classmethod
    def load(cls, folder: Path, scenario: str) -> "ScenarioResult":
        path = folder / f"{scenario}.json"
        return cls.model_validate_json(path.read_text()) if path.exists() else cls(scenario=scenario)

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.scenario}.json").write_text(self.model_dump_json(indent=1) + "\n")

    @property
    def names(self) -> list[str]:
        return [name for name in (*SERVERS, BASELINE) if name in self.servers]

    def values_of(self, figure: Figure) -> dict[str, float]:
        results = {name: self.servers[name] for name in self.names}
        return {name: one.values[figure.name] for name, one in results.items() if figure.name in one.values}

    def meets(self, figure: Figure, target: Target) -> bool | None:
        """None when a figure is missing."""
        values = self.values_of(figure)
        if "promlake" not in values:
            return None
        bound = target.limit
        if target.of is not None:
            peers = PEERS if target.of == BETTER_PEER else [target.of]
            if any(peer not in values for peer in peers):
                return None
            bound *= (max if figure.higher_is_better else min)(values[peer] for peer in peers)
        return values["promlake"] >= bound if figure.higher_is_better else values["promlake"] <= bound
