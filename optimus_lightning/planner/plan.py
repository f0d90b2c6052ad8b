"""The parallel sizes that a user asks for."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from optimus_lightning.errors import OptimusError


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise OptimusError(f"{name} must be an integer of at least {least}, not {value!r}.")


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """How one module is spread over the devices. What is left out is picked at set-up.

    Args:
        pp: The number of pipeline stages.
        tp: The tensor-parallel size.
        ep: The expert-parallel size of a mixture's LLM. So many ranks of each stage divide its experts, and the tokens
            of each microbatch. They also split its attention as under ``tp``, if they divide its heads.
        dp: The number of data-parallel replicas of the pipeline. By default, they take the remaining devices.
        layers: The number of layers in each virtual stage. Virtual stage ``i`` runs on stage ``i % pp``.
        interleave: Virtual stages per stage. More of them shrink the bubbles and add transfers.
        v_shape: Two virtual stages per stage, placed down the pipeline and back up: ``0, ..., pp-1, pp-1, ..., 0``.
    """

    pp: int | None = None
    tp: int = 1
    ep: int = 1
    dp: int | None = None
    layers: Sequence[int] | None = None
    interleave: int | None = None
    v_shape: bool = False

    def __post_init__(self) -> None:
        check_count("Plan(tp=)", self.tp)
        check_count("Plan(ep=)", self.ep)
        if 1 < self.tp != self.ep > 1:
            raise OptimusError(
                f"Plan(tp={self.tp}, ep={self.ep}): both use the same ranks of a stage. Make them equal."
            )
        for name in ("pp", "dp", "interleave"):
            if getattr(self, name) is not None:
                check_count(f"Plan({name}=)", getattr(self, name))
        if not isinstance(self.v_shape, bool):
            raise OptimusError(f"Plan(v_shape=) takes True or False, not {self.v_shape!r}.")
        if self.v_shape and self.interleave not in (None, 2):
            raise OptimusError(f"Plan(v_shape=True) implies interleave=2. Leave interleave={self.interleave} out.")
        if self.layers is None:
            return
        if not isinstance(self.layers, Sequence) or isinstance(self.layers, str) or not self.layers:
            raise OptimusError(f"Plan(layers=) takes a layer count for each stage, as (3, 5), not {self.layers!r}.")
        object.__setattr__(self, "layers", tuple(self.layers))
        for count in self.layers:
            check_count("Each count in Plan(layers=)", count, least=0)

    @property
    def stage_size(self) -> int:
        """The ranks of one stage."""
        return max(self.tp, self.ep)

    @property
    def rounds(self) -> int | None:
        """The virtual stages per stage, if the plan says."""
        return 2 if self.v_shape else self.interleave

    def __repr__(self) -> str:
        given = [f"{f.name}={getattr(self, f.name)!r}" for f in fields(self) if getattr(self, f.name) != f.default]
        return f"Plan({', '.join(given)})"
