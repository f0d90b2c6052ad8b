"""A module's shape from the few numbers that papers give."""

from collections.abc import Mapping
from dataclasses import dataclass

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.fields import require_positive
from optimus_lightning.planner.workload import LayerSize, Mixture, ModuleShape, Work
from optimus_lightning.schedule.placement import LLM

_MOST_LAYERS = 2048


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """A plain transformer, as `optimus plan shapes=` describes one.

    Attributes:
        mlp: Its intermediate size, by default four times the hidden size.
        gated: Whether the MLP has three matrices.
        experts: Those of each layer, each an MLP of that size. A token goes to ``active_experts`` of them.
        head_size: By default, the width over the heads.
        vocabulary: The LLM's. Its embedding and its head stay with the step, on every rank.
        causal: By default, only the LLM is.
        frozen: An encoder's projector trains all the same.
        generator: Whether it follows the LLM.
    """

    layers: int
    width: int
    heads: int
    kv_heads: int | None = None
    mlp: int | None = None
    gated: bool = False
    experts: int | None = None
    active_experts: int = 1
    head_size: int | None = None
    vocabulary: int = 0
    causal: bool | None = None
    frozen: bool = False
    generator: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "kv_heads", "mlp", "experts", "active_experts", "head_size")
        if self.active_experts > (self.experts or 1):
            raise OptimusError(f"active_experts must be at most experts, not {self.active_experts}.")
        if self.layers > _MOST_LAYERS:
            raise OptimusError(f"layers must be at most {_MOST_LAYERS}, not {self.layers}.")

    def shape(self, is_llm: bool, upstream: bool, llm_width: int) -> ModuleShape:
        """``upstream`` says whether something before it trains."""
        width, mlp, kv_heads = self.width, self.mlp or 4 * self.width, self.kv_heads or self.heads
        inner, active = self.heads * (self.head_size or width / self.heads), self.active_experts
        attention = [(width, inner + 2 * inner * kv_heads / self.heads), (inner, width)]
        expert = [(width, mlp * (1 + self.gated)), (mlp, width)]
        dense, sparse = (sum(rows * columns for rows, columns in matrices) for matrices in (attention, expert))
        used, parameters, trains = dense + active * sparse, dense + (self.experts or 1) * sparse, not self.frozen
        passes, mixture = (upstream or trains) + trains, None
        if self.experts and is_llm:
            mixture = Mixture(self.experts, active, 1 - dense / used, 1 - dense / parameters)
        work = Work(2 * used, 2 * used * passes)
        size = LayerSize(parameters, parameters * trains, sum(map(sum, attention + active * expert)) * bool(passes))
        works, sizes, table = [work] * self.layers, [size] * self.layers, width * self.vocabulary * is_llm
        if not is_llm:
            projector = width * llm_width
            works[-1] = Work(work.forward + 2 * projector, work.backward + 2 * projector * (bool(passes) + 1))
            sizes[-1] = LayerSize(size.parameters + projector, size.trained + projector, size.kept)
        return ModuleShape(
            tuple(works),
            (("heads", self.heads), ("key-value heads", kv_heads), ("MLP columns", mlp))[: 2 if mixture else 3],
            follows=self.generator,
            sizes=tuple(sizes),
            shared=LayerSize(2 * table, 2 * table * trains),
            head=Work(2 * table, 2 * table * passes),
            width=width,
            vocabulary=self.vocabulary * is_llm,
            attention=inner * (2.0 if (is_llm if self.causal is None else self.causal) else 4.0),
            collectives=2 if mixture else 4,
            mixture=mixture,
        )


def shapes_from(modules: Mapping[str, Transformer]) -> dict[str, ModuleShape]:
    if LLM not in modules or modules[LLM].generator:
        raise OptimusError(f"shapes.{LLM} is missing, or is marked as a generator. It is the module that is pipelined.")
    llm, fed = modules[LLM], any(name != LLM and not module.generator for name, module in modules.items())
    others = {name: one.shape(False, one.generator, llm.width) for name, one in modules.items() if name != LLM}
    return {LLM: llm.shape(True, fed, llm.width), **others}
