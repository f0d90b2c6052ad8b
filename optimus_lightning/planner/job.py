"""What is to be trained, on what, and which choices have been made already."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from statistics import fmean, pstdev

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.cluster import Cluster
from optimus_lightning.planner.mix import Mix, Size
from optimus_lightning.planner.plan import Plan
from optimus_lightning.planner.profile import Precision, Profile
from optimus_lightning.planner.workload import LayerSize, ModuleShape
from optimus_lightning.schedule.placement import LLM

_SAMPLES = 512  # over the steps that are drawn from the mix, unless one has more
_NOMINAL_ITEMS = (0, 2, 6, 8)


@dataclass(frozen=True, kw_only=True)
class Fixed:
    """What a search leaves as it is.

    Attributes:
        free_tp: Whether ``llm.tp`` is searched all the same.
        encoders: The plans that were given. The others are searched.
        whole_encoders: Whether those others stay whole on every rank for as long as that fits.
        at_setup: Whether the data is only a guess. The search then skips ``pp=1``, uneven cuts and deep interleaving.
        may_recompute: Whether ``auto`` and ``dip`` may get a memory limit, to fit.
    """

    llm: Plan = field(default_factory=Plan)
    free_tp: bool = True
    encoders: Mapping[str, Plan] = field(default_factory=dict)
    whole_encoders: bool = False
    at_setup: bool = False
    microbatch_size: int | None = None
    may_recompute: bool = True


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model, its data and the hardware: all that a search needs to know.

    Attributes:
        batch: The samples of one optimizer step, over all devices.
        recompute: Whether the model checkpoints every layer by itself.
        shard_optimizer: Whether the replicas of a weight divide its optimizer state among them.
    """

    shapes: Mapping[str, ModuleShape]
    mix: Mix
    batch: int
    devices: int
    cluster: Cluster
    profile: Profile
    recompute: bool = False
    shard_optimizer: bool = True
    most_steps: int = 8
    _lengths: dict[int, tuple[float, float]] = field(default_factory=dict, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if missing := [name for name in self.shapes if name not in self.profile.modules]:
            raise OptimusError(f"The profile lacks modules.{missing[0]}. Measure one for this model.")
        for name in {name for size in self.mix.samples for name, count in size.items.items() if count}:
            if name == LLM or name not in self.shapes:
                others = [name for name in self.shapes if name != LLM]
                raise OptimusError(f"The mix has items.{name}, but this model's encoders are {others}.")

    @cached_property
    def precision(self) -> Precision:
        return Precision.named(self.profile.precision)

    @cached_property
    def steps(self) -> list[list[Size]]:
        """The global batches that every candidate plays: one if all are alike."""
        count = max(1, min(self.most_steps, _SAMPLES // self.batch)) if len(self.mix.samples) > 1 else 1
        drawn = self.mix.draw(count * self.batch, seed=0)
        return [drawn[start : start + self.batch] for start in range(0, len(drawn), self.batch)]

    def tokens(self, module: str, size: Size) -> float:
        """A generator that the mix does not name sees the LLM's tokens."""
        own = module == LLM or (self.shapes[module].follows and module not in size.items)
        return size.tokens if own else size.encoder_tokens(module)

    @cached_property
    def mean_tokens(self) -> dict[str, float]:
        total = sum(size.weight for size in self.mix.samples)
        return {name: sum(s.weight * self.tokens(name, s) for s in self.mix.samples) / total for name in self.shapes}

    def lengths(self, microbatch_size: int) -> tuple[float, float]:
        """The mean of the LLM's tokens in a padded microbatch, and their standard deviation."""
        if microbatch_size not in self._lengths:
            tokens = [size.tokens for step in self.steps for size in step]
            starts = range(0, len(tokens), microbatch_size)
            padded = [microbatch_size * max(tokens[start : start + microbatch_size]) for start in starts]
            self._lengths[microbatch_size] = fmean(padded), pstdev(padded)
        return self._lengths[microbatch_size]

    @cached_property
    def attending(self) -> dict[str, ModuleShape]:
        """The shapes with attention, at the mean length of the sequence that a token is in."""
        found = {}
        for name, shape in self.shapes.items():
            rows = [(s.weight * self.tokens(name, s), s.item_tokens.get(name, s.tokens)) for s in self.mix.samples]
            found[name] = shape.attending(sum(a * b for a, b in rows) / (sum(a for a, _ in rows) or 1.0))
        return found

    @cached_property
    def loaded(self) -> dict[str, ModuleShape]:
        """The shapes for cutting, with each module's work for one token of the LLM's."""
        tokens = self.mean_tokens
        return {name: shape.scaled(tokens[name] / tokens[LLM] or 1.0) for name, shape in self.attending.items()}

    @cached_property
    def sums(self) -> dict[str, list[list[float]]]:
        """Prefix sums over each module's layers: of work, of size, and of those that have a backward or activations."""
        found = {}
        for name, shape in self.attending.items():
            layers = zip(shape.layers, shape.sizes or [LayerSize()] * len(shape.layers), strict=True)
            rows = [(*work, *size, work.backward > 0, size.kept > 0) for work, size in layers]
            found[name] = [[0.0, *accumulate(column)] for column in zip(*rows, strict=True)]
        return found

    def mfu(self, seconds: float) -> float:
        """Of a step that takes so long. Padding and recomputation do not count."""
        flops = sum(shape.flops * self.mean_tokens[name] for name, shape in self.attending.items())
        flops += sum(self.shapes[LLM].head) * self.mean_tokens[LLM]
        return flops * self.batch / (seconds * self.devices * self.cluster.peak_tflops * 1e12)


def nominal_mix(shapes: Mapping[str, ModuleShape], tokens: int) -> Mix:
    """Uneven item counts, with which each encoder sees as many tokens as the LLM."""
    encoders = [name for name, shape in shapes.items() if name != LLM and not shape.follows]
    each = dict.fromkeys(encoders, tokens * len(_NOMINAL_ITEMS) / sum(_NOMINAL_ITEMS))
    return Mix.of(Size(tokens, dict.fromkeys(encoders, count), each) for count in _NOMINAL_ITEMS)
