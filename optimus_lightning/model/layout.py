"""How a user says where a model's parts are, if they cannot be found."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.plan import check_count
from optimus_lightning.schedule.placement import FIRST, LAST, LLM, STEP


def _as_tuple(value: Sequence[Any]) -> tuple[Any, ...]:
    return (value,) if isinstance(value, str | int) else tuple(value)


def _settle_projections(owner: "Encoder | Layout") -> None:
    kind, column = type(owner).__name__, owner.column
    column = dict(column) if isinstance(column, Mapping) else dict.fromkeys(_as_tuple(column), 1)
    row, heads = _as_tuple(owner.row), _as_tuple(owner.heads)
    if not all(isinstance(path, str) for path in (*column, *row, *heads)):
        raise OptimusError(f"{kind}(column=, row=, heads=) take paths within a layer, such as 'attn.q_proj'.")
    for fused in column.values():
        check_count(f"Each count in {kind}(column=)", fused)
    if (column or row or heads) and not (column and row and owner.layers):
        raise OptimusError(f"Tensor parallelism needs all of {kind}(layers=, column=, row=).")
    if both := column.keys() & set(row):
        raise OptimusError(f"{kind} lists {min(both)!r} in both column= and row=.")
    for name, value in (("column", column), ("row", row), ("heads", heads)):
        object.__setattr__(owner, name, value)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """One encoder, or one generator. Paths are dotted attribute names, from the LightningModule.

    Args:
        module: The module or method that the step calls to encode its items.
        layers: The encoder's ``ModuleList``. Without it, the encoder is never cut.
        inputs: Batch keys that hold its items along dim 0, in sample order. Schedules and plans take the size of a
            call from them before the step has made it.
        counts: The batch key that holds each sample's item count. By default, each sample has one item.
        cross_attention: Whether every layer of the LLM reads the features. They have columns of their own, which
            could be taken for the text's, so no padding is then trimmed.
        column, row, heads: How tensor parallelism splits each of its layers, as in :class:`Layout`.
    """

    module: str
    layers: str | None = None
    inputs: Sequence[str | int] = ()
    counts: str | int | None = None
    cross_attention: bool = False
    column: Sequence[str] | Mapping[str, int] = field(default=(), hash=False)
    row: Sequence[str] = ()
    heads: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.module, str) or not isinstance(self.layers, str | None):
            raise OptimusError("Encoder(module=, layers=) take attribute paths such as 'vision.blocks', not modules.")
        object.__setattr__(self, "inputs", _as_tuple(self.inputs))
        if self.counts is not None and not self.inputs:
            raise OptimusError(f"Encoder(counts={self.counts!r}) needs inputs=, the batch keys that it counts.")
        _settle_projections(self)


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Where a model's parts are. Parameters that it does not list are replicated, with summed gradients.

    Args:
        layers: The path of the LLM's ``ModuleList``. Leave it out to have the decoder and the encoders found.
        encoders: The encoders, by name.
        generators: By name, the modules that the step calls after the LLM, such as a diffusion model. Each is a
            path, or an :class:`Encoder` that also names its layers and inputs.
        split: A function from a batch to sub-batches, for each of which the step runs.
        first: Modules that only the first stage holds and runs, such as an embedding too large for every rank.
        last: The same for the last stage, such as the head.
        column: For tensor parallelism, the linear modules of each layer that are split by their outputs, as paths
            from the layer. A mapping gives the number of matrices that each one fuses, as in ``{"attn.qkv": 3}``.
        row: The linear modules that take those outputs, and are split by their inputs.
        heads: Attributes that count attention heads, such as ``"attn.num_heads"``. Each rank sees its own share.
    """

    layers: str | None = None
    encoders: Mapping[str, Encoder] = field(default_factory=dict)
    generators: Mapping[str, Encoder | str] = field(default_factory=dict)
    split: Callable[[Any], Sequence[Any]] | None = None
    first: Sequence[str] = ()
    last: Sequence[str] = ()
    column: Sequence[str] | Mapping[str, int] = ()
    row: Sequence[str] = ()
    heads: Sequence[str] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "first", _as_tuple(self.first))
        object.__setattr__(self, "last", _as_tuple(self.last))
        if not isinstance(self.layers, str | None) or not all(isinstance(p, str) for p in (*self.first, *self.last)):
            raise OptimusError("Layout(layers=, first=, last=) take attribute paths such as 'llm.layers', not modules.")
        if not isinstance(self.encoders, Mapping) or not all(isinstance(e, Encoder) for e in self.encoders.values()):
            raise OptimusError("Layout(encoders=) maps names to Encoders, as in {'vision': Encoder(module='vision')}.")
        object.__setattr__(self, "encoders", dict(self.encoders))
        self._settle_generators()
        for name in {LLM, STEP, FIRST, LAST} & {*self.encoders, *self.generators}:
            raise OptimusError(f"Layout(encoders=, generators=): the name {name!r} is taken. Choose another.")
        if self.layers is None and (self.encoders or self.generators):
            raise OptimusError("Layout(encoders=, generators=) need layers=, the path of the LLM's ModuleList.")
        if self.split is not None and not callable(self.split):
            raise OptimusError(f"Layout(split=) takes a function from a batch to sub-batches, not {self.split!r}.")
        _settle_projections(self)

    def _settle_generators(self) -> None:
        given = self.generators
        if not isinstance(given, Mapping) or not all(isinstance(one, Encoder | str) for one in given.values()):
            raise OptimusError("Layout(generators=) maps names to paths or Encoders, as in {'image': 'diffuser'}.")
        generators = {name: Encoder(module=one) if isinstance(one, str) else one for name, one in given.items()}
        if both := generators.keys() & self.encoders.keys():
            raise OptimusError(f"Layout uses the name {min(both)!r} in both encoders= and generators=.")
        if any(generator.cross_attention for generator in generators.values()):
            raise OptimusError("A generator has no features for the LLM to read. Leave cross_attention= out.")
        object.__setattr__(self, "generators", generators)
