"""What a run measured, and the figures that follow from it."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from optimus_lightning.bench.settings import BASELINE, EXPERT, LLM_ONLY, OURS, TORCH_PIPELINES, WARMUP_STEPS, Settings
from optimus_lightning.report.bench_table import Ratio, Standing, Standings

# Relative. Rounding differs with the order of sums, and far more so in a GPU's TF32 products.
LOSS_TOLERANCE = {"paced": 1e-4, "real": 1e-4, "gpu": 5e-3}
HALF_TOLERANCE = 2e-2


@dataclass
class Record:
    """One contender's measurements. Lists have an entry per step, the warm-up steps first."""

    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    bubble_ratios: list[float | None] = field(default_factory=list)
    hidden: list[float | None] = field(default_factory=list)  # as `BubbleRatio` reports it
    link_seconds: list[dict[str, float]] = field(default_factory=list)  # in which a rank's paced links were busy
    paced_seconds: list[float] = field(default_factory=list)  # what the products of all ranks were due to take
    peak_bytes: int = 0
    cut: tuple[int, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class Race:
    """All contenders on one kind of image counts."""

    counts: str
    images: list[list[int]]
    bound_seconds: list[float]
    reference_losses: list[float]
    records: dict[str, Record]
    encoder_shares: list[float] = field(default_factory=list)  # of each step's FLOPs


@dataclass(frozen=True, kw_only=True)
class Results:
    """What a race has measured."""

    settings: Settings
    machine: str
    races: list[Race]

    @property
    def label(self) -> str:
        """What kind of figures these are."""
        if self.settings.shared_gpu:
            return "GPU, ranks sharing one device over gloo"
        return {"paced": "paced", "real": "real compute", "gpu": "GPU"}[self.settings.mode]

    def standings(self) -> list[Standings]:
        """The figures, one table per kind of image counts."""
        return [self._standings(race) for race in self.races]

    def to_dict(self) -> dict[str, Any]:
        """The figures and every measurement behind them, ready for JSON."""
        return {"label": self.label, **asdict(self), "standings": [asdict(table) for table in self.standings()]}

    def _standings(self, race: Race) -> Standings:
        settings = self.settings
        rounds = {name: self._by_round(record.seconds) for name, record in race.records.items()}
        bound = float(self._by_round(race.bound_seconds).mean())
        pipelines = [name for name in rounds if name in TORCH_PIPELINES]
        best = min(pipelines, key=lambda name: rounds[name].mean(), default=None)
        reference = np.array(race.reference_losses[:WARMUP_STEPS])
        rows, tolerance = [], LOSS_TOLERANCE[settings.mode] if settings.precision == "32-true" else HALF_TOLERANCE
        for name, record in race.records.items():
            seconds = float(rounds[name].mean())
            reported = [ratio for ratio in record.bubble_ratios[WARMUP_STEPS:] if ratio is not None]
            measured = len(reported) == len(record.seconds) - WARMUP_STEPS
            bubble = np.average(reported, weights=record.seconds[WARMUP_STEPS:]) if measured else 1 - bound / seconds
            loss_error = float(np.abs(record.losses[:WARMUP_STEPS] / reference - 1).max())
            loss_error *= name != LLM_ONLY  # it trains on other samples
            hidden = reported_hidden = None
            if LLM_ONLY in rounds and name != LLM_ONLY and name in OURS and settings.workload == "toy":
                encoding = np.multiply(race.bound_seconds, race.encoder_shares)[WARMUP_STEPS:]
                hidden = float(1 - (seconds - rounds[LLM_ONLY].mean()) / encoding.mean())
                reported_hidden = float(np.average([x or 0.0 for x in record.hidden[WARMUP_STEPS:]], weights=encoding))
            busy = record.link_seconds[WARMUP_STEPS:]
            rows.append(
                Standing(
                    contender=name,
                    step_seconds=seconds,
                    share_of_bound=bound / seconds,
                    bubble_ratio=float(bubble),
                    bubble_measured=measured,
                    peak_bytes=record.peak_bytes,
                    versus_torch=_paired(rounds[best], rounds[name]) if best else None,
                    versus_ddp=_paired(rounds["ddp"], rounds[name]) if "ddp" in rounds else None,
                    versus_expert=_paired(rounds[EXPERT], rounds[name]) if EXPERT in rounds else None,
                    versus_text=_paired(rounds[LLM_ONLY], rounds[name]) if LLM_ONLY in rounds else None,
                    loss_error=loss_error,
                    loss_agrees=loss_error <= tolerance,
                    cut=record.cut,
                    versus_balanced=_paired(rounds[BASELINE], rounds[name]) if BASELINE in rounds else None,
                    hidden=hidden,
                    reported_hidden=reported_hidden,
                    link_shares={key: float(np.mean([one[key] for one in busy]) / seconds) for key in settings.links},
                )
            )
        ranks = f"{settings.ranks} ranks"
        if settings.pp < settings.ranks:
            ranks += f" (pp={settings.pp}, tp={settings.tp}, dp={settings.dp})"
        samples = "microbatches" if settings.workload == "toy" else f"samples of {settings.workload}"
        return Standings(
            title=f"{self.label}: {ranks}, {settings.microbatches} {samples}, {race.counts} counts",
            counts=race.counts,
            bound_seconds=bound,
            best_torch=best,
            rows=rows,
            skipped={name: reason for name in settings.contenders if (reason := settings.skip_reason(name))},
        )

    def _by_round(self, seconds: list[float]) -> np.ndarray:
        return np.reshape(seconds[WARMUP_STEPS:], (self.settings.rounds, self.settings.steps)).mean(axis=1)


def _paired(baseline: np.ndarray, own: np.ndarray) -> Ratio:
    """The geometric mean over rounds of the baseline's time over one's own, with its standard error."""
    logs = np.log(baseline / own)
    value = float(np.exp(logs.mean()))
    return Ratio(value, value * float(logs.std(ddof=1) / np.sqrt(len(logs))) if len(logs) > 1 else None)
