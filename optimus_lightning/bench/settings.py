"""The benchmark's options, checked before any rank starts."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from math import inf
from typing import Any

import torch

from optimus_lightning.bench.pacing import Link
from optimus_lightning.data.loader import usable_cores
from optimus_lightning.errors import OptimusError
from optimus_lightning.schedule.preset import Encoders, Preset
from optimus_lightning.schedule.presets import PRESETS, balanced, optimus

MODES = ("paced", "real", "gpu")
COUNTS = ("uniform", "skewed")
VIDEOS = "videos"  # among images and text. They are raced only when they are named
TORCH_PIPELINES = ("torch_1f1b", "torch_interleaved", "torch_zbv")
BASELINE = balanced.PRESET.name
SCHEDULES = ("first_stage", "balanced", "phases", "optimus", "disttrain", "dip", "auto")  # raced by default
CONTENDERS = (*SCHEDULES, *TORCH_PIPELINES, "ddp", "fsdp2")
# Presets with a part of their method, and `optimus` with no images at all. They run only when they are named.
RECOMPUTED = "dip_recomputed"  # the model checkpoints every layer, and there is no memory limit
_OF_DIP = ("dip_segments", "dip_unordered", RECOMPUTED)
ABLATIONS = ("optimus_coarse", "optimus_pp", "optimus_dp", *_OF_DIP, "disttrain_unordered")
LLM_ONLY = "llm_only"
BARE, EXPERT = "bare", "expert_ddp"  # strategy="optimus" with no arguments, and DDP on packed, balanced batches
WORKLOADS = {
    "toy": CONTENDERS,
    "llava": (BARE, "auto", "ddp", EXPERT, "fsdp2", LLM_ONLY),
}  # with their usual contenders
CHAT_BATCH = 4
OURS = (*PRESETS, *ABLATIONS, LLM_ONLY)

# Untimed steps of every contender. Ours measures its costs in the first three; the last gives the peak memory.
WARMUP_STEPS = 4
PRODUCT_MS = 8.0
_LATER: Any = None  # the default of an option that `choose_settings` fills in


def preset_of(contender: str) -> Preset:
    """The preset that one of ``OURS`` runs. An ablation's name begins with its preset's."""
    return optimus.PRESET if contender == LLM_ONLY else PRESETS.get(contender) or PRESETS[contender.partition("_")[0]]


class SettingsError(OptimusError):
    """An option is invalid, or asks for more than this machine has."""


@dataclass(kw_only=True)
class Settings:
    """Checked options with every default filled in. Build one with `choose_settings`."""

    mode: str = "paced"
    workload: str = "toy"
    ranks: int = _LATER
    contenders: tuple[str, ...] = _LATER
    counts: tuple[str, ...] = COUNTS
    microbatches: int = _LATER
    accumulate: int = _LATER
    steps: int = 2
    rounds: int = 5
    seed: int = 0
    timeout: int = 180
    shared_gpu: bool
    tp: int = 1
    dp: int = 1
    interleave: int | None = None
    encoder_pp: int = 1
    encoder_tp: int = 1
    llm_layers: int = _LATER
    encoder_layers: int = _LATER
    generator_layers: int = 0
    product_ms: float = _LATER
    slowdown: float = _LATER
    memory_limit: float | None = None
    precision: str = "32-true"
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
        if self.workload == "toy" and contender in (BARE, EXPERT):
            return "it is raced with workload=llava only"
        if self.workload != "toy" and contender in (*TORCH_PIPELINES, *ABLATIONS):
            return "it is raced with workload=toy only"
        if self.pp < self.ranks and contender in TORCH_PIPELINES:
            return "it is raced as one pipeline over all ranks only"
        if self.generator_layers and contender in TORCH_PIPELINES:
            return "it is raced without a generator only"
        apart = contender in OURS and preset_of(contender).encoders is Encoders.UNITS
        if apart and self.pp <= self.encoder_pp + (self.generator_layers > 0):
            return "it needs a stage for each module"
        if self.memory_limit and contender in OURS and not preset_of(contender).follows_memory_limit:
            return "it cannot follow a memory_limit"
        if self.links and contender in ("ddp", "fsdp2"):
            return "its collectives would not use the paced links"
        if self.shared_gpu and contender in TORCH_PIPELINES:
            return "it sends CUDA tensors point to point, which needs NCCL and so one GPU per rank"
        if self.shared_gpu and contender == "fsdp2":
            return "it is raced on NCCL only, which needs one GPU per rank"
        return None


OPTIONS = (*(field.name for field in fields(Settings) if field.default is not MISSING), "tp_link", "dp_link")


def choose_settings(*, tp_link: object = None, dp_link: object = None, **options: Any) -> Settings:
    """Check the options of `optimus bench` and fill in those that depend on the mode or the machine.

    A link is a latency in ms and a bandwidth in MB/s. The other options are the fields of `Settings`.
    """
    links = {name: _link(name, link) for name, link in (("tp", tp_link), ("dp", dp_link)) if link is not None}
    gpus = torch.cuda.device_count() if options.get("mode") == "gpu" else 0
    settings = Settings(**options, shared_gpu=gpus == 1, links=links)
    if settings.mode not in MODES:
        raise SettingsError(f"mode={settings.mode} is unknown: choose one of {', '.join(MODES)}.")
    if settings.workload not in WORKLOADS:
        raise SettingsError(f"workload={settings.workload} is unknown: choose one of {', '.join(WORKLOADS)}.")
    paced, chats = settings.mode == "paced", settings.workload != "toy"
    ranks = _count(settings, "ranks", least=2, default=4 if paced else max(2, gpus))
    _check_devices(settings.mode, ranks, gpus)
    microbatches = _count(settings, "microbatches", default=(16 if chats else 2 if paced else 4) * ranks)
    if chats:
        _check_chats(settings)
    if microbatches % ranks:
        raise SettingsError(
            f"microbatches={microbatches} is not a multiple of ranks={ranks}, but every rank loads an equal share "
            f"of the batch: try microbatches={(microbatches // ranks + 1) * ranks}."
        )
    accumulate = _count(settings, "accumulate", default=max(1, microbatches // ranks // CHAT_BATCH) if chats else 1)
    if microbatches // ranks % accumulate or (chats and microbatches != ranks * accumulate * CHAT_BATCH):
        size = f"batches of {CHAT_BATCH}" if chats else "equal batches"
        raise SettingsError(
            f"accumulate={accumulate} does not divide a rank's {microbatches // ranks} samples into {size}."
        )
    for option in ("steps", "rounds", "timeout"):
        _count(settings, option)
    _count(settings, "seed", least=0)
    _check_plan(settings)
    _check_trainer(settings)
    speeds = {"product_ms": settings.product_ms, "slowdown": settings.slowdown}
    for option, value in (speeds | {"tp_link": tp_link, "dp_link": dp_link}).items():
        if value is not None and not paced:
            raise SettingsError(f"{option}={value} needs mode=paced.")
        if value is not None and option in speeds and not _is_positive(value):
            raise SettingsError(f"{option}={value!r} is invalid: give a positive number.")
    settings.product_ms, settings.slowdown = settings.product_ms or PRODUCT_MS, settings.slowdown or 1.0
    contenders = WORKLOADS[settings.workload] if settings.contenders is None else settings.contenders
    settings.contenders = _names("contenders", contenders, (*dict.fromkeys((*CONTENDERS, *OURS, BARE, EXPERT)),))
    settings.counts = _names("counts", settings.counts, COUNTS if chats else (*COUNTS, VIDEOS))
    if all(reasons := [settings.skip_reason(name) for name in settings.contenders]):
        raise SettingsError(
            f"None of contenders={list(settings.contenders)} can run ({reasons[0]}): add one of our presets."
        )
    return settings


def _check_trainer(settings: Settings) -> None:
    toy, limit = settings.workload == "toy", settings.memory_limit
    if limit is not None and not (toy and _is_positive(limit)):
        raise SettingsError(f"memory_limit={limit!r} is invalid: give a positive number of bytes, with workload=toy.")
    if settings.precision not in ("32-true", "bf16-mixed")[: 2 - toy]:
        raise SettingsError(f"precision={settings.precision} is invalid: give 32-true, or bf16-mixed with llava.")


def _check_chats(settings: Settings) -> None:
    if settings.mode == "paced":
        raise SettingsError("workload=llava computes for real: add mode=real or mode=gpu.")
    if settings.microbatches % (rows := CHAT_BATCH * settings.ranks):
        raise SettingsError(
            f"workload=llava loads batches of {CHAT_BATCH}, so microbatches= must be a multiple of {rows}."
        )
    if settings.generator_layers or settings.interleave or settings.encoder_pp != 1 or settings.encoder_tp != 1:
        raise SettingsError("generator_layers=, interleave=, encoder_pp= and encoder_tp= need workload=toy.")
    _count(settings, "encoder_layers", default=4 * settings.pp)


def _check_plan(settings: Settings) -> None:
    tp, dp, encoder_pp, encoder_tp = (_count(settings, option) for option in ("tp", "dp", "encoder_pp", "encoder_tp"))
    if settings.ranks % (tp * dp):
        raise SettingsError(f"tp={tp} x dp={dp} does not divide ranks={settings.ranks}.")
    if settings.pp % encoder_pp or tp % encoder_tp:
        raise SettingsError(
            f"encoder_pp={encoder_pp} must divide the {settings.pp} stages, and encoder_tp={encoder_tp} tp={tp}."
        )
    _count(settings, "llm_layers", least=2 * settings.pp, default=4 * settings.pp)
    _count(settings, "encoder_layers", least=encoder_pp, default=2 * settings.pp)
    if settings.interleave is not None:
        _count(settings, "interleave")
    if _count(settings, "generator_layers", least=0) and tp > 1:
        raise SettingsError(f"generator_layers={settings.generator_layers} needs tp=1.")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < inf


def _link(name: str, link: Any) -> Link:
    match link:
        case [latency, bandwidth] if (latency == 0 or _is_positive(latency)) and _is_positive(bandwidth):
            return Link(latency, bandwidth)
    raise SettingsError(f"{name}_link={link!r} is invalid: give [latency in ms, bandwidth in MB/s].")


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


def _count(settings: Settings, option: str, least: int = 1, default: int | None = None) -> int:
    """Check a whole number, for which ``default`` is filled in if it was left out."""
    if getattr(settings, option) is None:
        setattr(settings, option, default)
    if type(value := getattr(settings, option)) is not int or value < least:
        raise SettingsError(f"{option}={value!r} is invalid: give a whole number of at least {least}.")
    return value


def _names(option: str, value: object, known: tuple[str, ...]) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value
    if not isinstance(names, Sequence) or not names:
        raise SettingsError(f"{option}={value!r} is invalid: give one or a list of {', '.join(known)}.")
    for name in names:
        if name not in known:
            raise SettingsError(f"{option} names {name!r}, which is unknown: choose among {', '.join(known)}.")
    return tuple(dict.fromkeys(names))
