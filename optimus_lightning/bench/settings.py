"""The benchmark's options, checked before any rank starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch

from optimus_lightning.bench.links import Link
from optimus_lightning.data.loader import usable_cores

MODES = ("paced", "real", "gpu")
COUNTS = ("uniform", "skewed")
PRESETS = ("first_stage", "balanced", "phases", "optimus", "disttrain", "dip", "auto")
TORCH_PIPELINES = ("torch_1f1b", "torch_interleaved", "torch_zbv")
CONTENDERS = (*PRESETS, *TORCH_PIPELINES, "ddp", "fsdp2")
# Presets with a part of their method, and `optimus` with no images at all. They run only when they are named.
ABLATIONS = ("optimus_coarse", "optimus_pp", "optimus_dp", "dip_segments", "dip_unordered", "disttrain_unordered")
LLM_ONLY = "llm_only"
OURS = (*PRESETS, *ABLATIONS, LLM_ONLY)

# Untimed steps of every contender. Ours measures its costs in the first three; the last gives the peak memory.
WARMUP_STEPS = 4
PRODUCT_MS = 8.0


class SettingsError(ValueError):
    """An option is invalid, or asks for more than this machine has."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Checked options with every default filled in. Build one with `choose_settings`."""

    mode: str
    ranks: int
    contenders: tuple[str, ...]
    counts: tuple[str, ...]
    microbatches: int
    steps: int
    rounds: int
    seed: int
    timeout: int
    shared_gpu: bool
    tp: int
    dp: int
    interleave: int | None
    encoder_pp: int
    encoder_tp: int
    llm_layers: int
    encoder_layers: int
    generator_layers: int
    product_ms: float
    slowdown: float
    links: dict[str, Link]

    @property
    def pp(self) -> int:
        return self.ranks // (self.tp * self.dp)

    @property
    def total_steps(self) -> int:
        return WARMUP_STEPS + self.rounds * self.steps

    def device(self, rank: int) -> torch.device:
        if self.mode != "gpu":
            return torch.device("cpu")
        return torch.device("cuda", 0 if self.shared_gpu else rank)

    @property
    def backend(self) -> str:
        return "nccl" if self.mode == "gpu" and not self.shared_gpu else "gloo"

    def skip_reason(self, contender: str) -> str | None:
        """Why a contender cannot run under these settings, if it cannot."""
        if self.pp < self.ranks and contender in TORCH_PIPELINES:
            return "it is raced as one pipeline over all ranks only"
        if self.generator_layers and contender in TORCH_PIPELINES:
            return "it is raced without a generator only"
        if contender.startswith("disttrain") and self.pp <= self.encoder_pp + (self.generator_layers > 0):
            return "it needs a stage for each module"
        if self.links and contender in ("ddp", "fsdp2"):
            return "its collectives would not use the paced links"
        if self.shared_gpu and contender in TORCH_PIPELINES:
            return "it sends CUDA tensors point to point, which needs NCCL and so one GPU per rank"
        if self.shared_gpu and contender == "fsdp2":
            return "it is raced on NCCL only, which needs one GPU per rank"
        return None


def choose_settings(
    *,
    mode: str = "paced",
    ranks: int | None = None,
    contenders: str | Sequence[str] = CONTENDERS,
    counts: str | Sequence[str] = COUNTS,
    microbatches: int | None = None,
    steps: int = 2,
    rounds: int = 5,
    seed: int = 0,
    timeout: int = 180,
    tp: int = 1,
    dp: int = 1,
    interleave: int | None = None,
    encoder_pp: int = 1,
    encoder_tp: int = 1,
    llm_layers: int | None = None,
    encoder_layers: int | None = None,
    generator_layers: int = 0,
    product_ms: float | None = None,
    slowdown: float | None = None,
    tp_link: Sequence[float] | None = None,
    dp_link: Sequence[float] | None = None,
) -> Settings:
    """Check the options of `optimus bench` and fill in those that depend on the mode or the machine."""
    if mode not in MODES:
        raise SettingsError(f"mode={mode} is unknown: choose one of {', '.join(MODES)}.")
    gpus = torch.cuda.device_count() if mode == "gpu" else 0
    if ranks is None:
        ranks = 4 if mode == "paced" else max(2, gpus)
    _check_integer("ranks", ranks, least=2)
    _check_devices(mode, ranks, gpus)
    if microbatches is None:
        microbatches = (2 if mode == "paced" else 4) * ranks
    _check_integer("microbatches", microbatches, least=1)
    if microbatches % ranks:
        raise SettingsError(
            f"microbatches={microbatches} is not a multiple of ranks={ranks}, but every rank loads an equal share "
            f"of the batch: try microbatches={(microbatches // ranks + 1) * ranks}."
        )
    _check_integer("steps", steps, least=1)
    _check_integer("rounds", rounds, least=1)
    _check_integer("seed", seed, least=0)
    _check_integer("timeout", timeout, least=1)
    pp = _depth(ranks, tp, dp, encoder_pp, encoder_tp)
    llm_layers = 4 * pp if llm_layers is None else llm_layers
    encoder_layers = 2 * pp if encoder_layers is None else encoder_layers
    _check_integer("llm_layers", llm_layers, least=2 * pp)
    if interleave is not None:
        _check_integer("interleave", interleave, least=1)
    _check_integer("encoder_layers", encoder_layers, least=encoder_pp)
    _check_integer("generator_layers", generator_layers, least=0)
    if generator_layers and tp > 1:
        raise SettingsError(f"generator_layers={generator_layers} needs tp=1.")
    paced = {"product_ms": product_ms, "slowdown": slowdown}
    for option, value in (paced | {"tp_link": tp_link, "dp_link": dp_link}).items():
        if value is not None and mode != "paced":
            raise SettingsError(f"{option}={value} needs mode=paced.")
        if value is not None and option in paced and not _is_positive(value):
            raise SettingsError(f"{option}={value!r} is invalid: give a positive number.")
    settings = Settings(
        mode=mode,
        ranks=ranks,
        contenders=_names("contenders", contenders, (*CONTENDERS, *ABLATIONS, LLM_ONLY)),
        counts=_names("counts", counts, COUNTS),
        microbatches=microbatches,
        steps=steps,
        rounds=rounds,
        seed=seed,
        timeout=timeout,
        shared_gpu=gpus == 1,
        tp=tp,
        dp=dp,
        interleave=interleave,
        encoder_pp=encoder_pp,
        encoder_tp=encoder_tp,
        llm_layers=llm_layers,
        encoder_layers=encoder_layers,
        generator_layers=generator_layers,
        product_ms=product_ms or PRODUCT_MS,
        slowdown=slowdown or 1.0,
        links={name: _link(name, link) for name, link in (("tp", tp_link), ("dp", dp_link)) if link is not None},
    )
    if all(settings.skip_reason(name) for name in settings.contenders):
        raise SettingsError(
            f"None of contenders={list(settings.contenders)} can run ({settings.skip_reason(settings.contenders[0])}): "
            "add one of our presets."
        )
    return settings


def _depth(ranks: int, tp: int, dp: int, encoder_pp: int, encoder_tp: int) -> int:
    for option, value in (("tp", tp), ("dp", dp), ("encoder_pp", encoder_pp), ("encoder_tp", encoder_tp)):
        _check_integer(option, value, least=1)
    if ranks % (tp * dp):
        raise SettingsError(f"tp={tp} x dp={dp} does not divide ranks={ranks}.")
    pp = ranks // (tp * dp)
    if pp % encoder_pp or tp % encoder_tp:
        raise SettingsError(
            f"encoder_pp={encoder_pp} must divide the {pp} stages, and encoder_tp={encoder_tp} tp={tp}."
        )
    return pp


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < inf


def _link(name: str, link: object) -> Link:
    if not (
        isinstance(link, Sequence)
        and len(link) == 2
        and (link[0] == 0 or _is_positive(link[0]))
        and _is_positive(link[1])
    ):
        raise SettingsError(f"{name}_link={link!r} is invalid: give [latency in ms, bandwidth in MB/s].")
    return Link(*link)


def _check_devices(mode: str, ranks: int, gpus: int) -> None:
    if mode == "real" and ranks > usable_cores():
        raise SettingsError(
            f"ranks={ranks} exceeds the {usable_cores()} usable cores, so one rank's bubbles would speed up another: "
            "lower ranks, or use mode=paced."
        )
    if mode == "gpu" and gpus == 0:
        raise SettingsError("mode=gpu needs a CUDA device and none is visible: use mode=real or mode=paced.")
    if 1 < gpus < ranks:
        raise SettingsError(f"ranks={ranks} exceeds the {gpus} visible GPUs: lower ranks, or use mode=paced.")


def _check_integer(option: str, value: object, *, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise SettingsError(f"{option}={value!r} is invalid: give a whole number of at least {least}.")


def _names(option: str, value: object, known: tuple[str, ...]) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not names:
        raise SettingsError(f"{option}={value!r} is invalid: give one or a list of {', '.join(known)}.")
    for name in names:
        if name not in known:
            raise SettingsError(f"{option} names {name!r}, which is unknown: choose among {', '.join(known)}.")
    return tuple(dict.fromkeys(names))
