"""A module's shape from the few numbers that papers give."""

from collections.abc import Mapping
from dataclasses import dataclass

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.fields import require_positive
from optimus_lightning.planner.workload import LayerSize, ModuleShape, Work
from optimus_lightning.schedule.placement import LLM

_MOST_LAYERS = 2048


@dataclass(frozen=True, kw_only=True)
class Transformer:
    """A plain transformer, as `optimus plan shapes=` describes one.

    Attributes:
        mlp: Its intermediate size, by default four times the hidden size.
        gated: Whether the MLP has three matrices.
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
    vocabulary: int = 0
    causal: bool | None = None
    frozen: bool = False
    generator: bool = False

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "kv_heads", "mlp")
        if self.layers > _MOST_LAYERS:
            raise OptimusError(f"layers must be at most {_MOST_LAYERS}, not {self.layers}.")

    def shape(self, is_llm: bool, upstream: bool, llm_width: int) -> ModuleShape:
        """``upstream`` says whether something before it trains."""
        width, mlp, kv_heads = self.width, self.mlp or 4 * self.width, self.kv_heads or self.heads
        qkv = width + 2 * width * kv_heads / self.heads
        matrices = [(width, qkv), (width, width), (width, mlp * (1 + self.gated)), (mlp, width)]
        parameters, trains = sum(rows * columns for rows, columns in matrices), not self.frozen
        passes = (upstream or trains) + trains
        work = Work(2 * parameters, 2 * parameters * passes)
        size = LayerSize(parameters, parameters * trains, sum(map(sum, matrices)) * bool(passes))
        works, sizes, table = [work] * self.layers, [size] * self.layers, width * self.vocabulary * is_llm
        if not is_llm:
            projector = width * llm_width
            works[-1] = Work(work.forward + 2 * projector, work.backward + 2 * projector * (bool(passes) + 1))
            sizes[-1] = LayerSize(size.parameters + projector, size.trained + projector, size.kept)
        return ModuleShape(
            tuple(works),
            (("heads", self.heads), ("key-value heads", kv_heads), ("MLP columns", mlp)),
            follows=self.generator,
            sizes=tuple(sizes),
            shared=LayerSize(2 * table, 2 * table * trains),
            head=Work(2 * table, 2 * table * passes),
            width=width,
            vocabulary=self.vocabulary * is_llm,
            attention=width * (2.0 if (is_llm if self.causal is None else self.causal) else 4.0),
        )


def shapes_from(modules: Mapping[str, Transformer]) -> dict[str, ModuleShape]:
    if LLM not in modules or modules[LLM].generator:
        raise OptimusError(f"shapes.{LLM} is missing, or is marked as a generator. It is the module that is pipelined.")
    llm, fed = modules[LLM], any(name != LLM and not module.generator for name, module in modules.items())
    others = {name: one.shape(False, one.generator, llm.width) for name, one in modules.items() if name != LLM}
    return {LLM: llm.shape(True, fed, llm.width), **others}
