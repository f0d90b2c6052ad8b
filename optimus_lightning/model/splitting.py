"""Which weights of a module tensor and expert parallelism split, and the sizes that they allow."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from torch import nn

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.layer_plans import LayerPlan
from optimus_lightning.model.parts import Split, part_of

Slot = tuple[nn.Module, str]


def _is_linear(module: Any) -> bool:
    plain = isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward
    return plain and isinstance(internals.parameters(module).get("weight"), nn.Parameter)


def _is_lora(module: Any) -> bool:
    adapted = hasattr(type(module), "reset_lora_parameters") and _is_linear(getattr(module, "base_layer", None))
    return adapted and not getattr(module, "lora_variant", None)  # DoRA normalises whole rows


def _is_lookup(module: nn.Module) -> bool:
    """An embedding whose result is linear in the rows that it looks up."""
    plain = type(module).forward is nn.Embedding.forward or type(module).__name__.endswith("ScaledWordEmbedding")
    return isinstance(module, nn.Embedding) and plain and module.max_norm is None


def _count_heads(features: int, size: int, attention: nn.Module) -> int:
    """Latent attention has heads of several sizes, but stores their number."""
    return features // size if features % size == 0 else getattr(attention, "num_heads", 1)


class Splitting:
    """What the ``plans`` of a module's layers come to.

    Attributes:
        columns, rows: The listed modules of all layers.
        regions: The submodules that hold columns. They see the whole sequence, and the rest of a layer a part of it.
        biased: The linear maps in rows whose bias only one TP rank may add.
        heads: The attributes that count heads.
        embeddings, outputs: The modules that are split by vocabulary.
        whole_features: The columns and rows that have all features outside their product.
        experts: By the module that a layer calls.
        splits: How each parameter is split.
        divided, unsplittable: As in :class:`ModuleShape`.
    """

    def __init__(self, layers: Sequence[nn.Module], path: str | None, plans: Sequence[LayerPlan]) -> None:
        self.layers, self._path = layers, path
        self.columns: list[nn.Module] = []
        self.rows: list[nn.Module] = []
        self.regions: dict[nn.Module, None] = {}
        self.biased: list[nn.Linear] = []
        self.heads: list[Slot] = []
        self.embeddings: list[nn.Embedding] = []
        self.outputs: list[nn.Linear] = []
        self.splits: dict[Slot, Split] = {}
        self.divided: dict[int, str] = {}
        self.unsplittable: str | None = None
        self.whole_features: set[nn.Module] = set()
        self.experts = {one.modules[0]: one for plan in plans for one in plan.experts}
        if not any(plan.column for plan in plans):
            self.unsplittable = (
                f"the layout names no column= and row= modules for {path or 'it'}. A recognised model gets them from "
                "its tp_plan, or if its layers hold nothing but attention and MLP projections of a known kind."
            )
        for index, (layer, plan) in enumerate(zip(layers, plans, strict=True)):
            if internals.compiled_call(layer) is not None or hasattr(layer, internals.uncompiled_module.name):
                self.unsplittable, self.experts = (
                    f"{path}.{index} is compiled, and a compiled layer cannot be split.",
                    {},
                )
                break
            self._add_layer(index, plan)

    def _add_layer(self, index: int, plan: LayerPlan) -> None:
        if plan.unknown is not None:
            style, name = plan.unknown
            self.unsplittable = f"the model's tp_plan gives {self._path}.{index}.{name} the unknown style {style!r}."
        self.whole_features |= {self._find(index, name, "column")[0] for name in plan.whole_features}
        self.regions |= {self._find(index, name, "column")[0]: None for name in plan.regions}
        for name, fused in plan.column.items():
            self._add_column(index, name, fused)
        for name in plan.row:
            self._add_row(index, name)
        for name in plan.heads:
            self._add_heads(index, name)

    def add_vocabulary(self, first: Sequence[nn.Module], last: Sequence[nn.Module]) -> None:
        self.embeddings = [module for module in first if _is_lookup(module)]  # type: ignore[misc]
        self.outputs = [module for module in last[-1:] if _is_linear(module)]  # type: ignore[misc]
        for module in (*self.embeddings, *self.outputs):
            self._split(module, Split(0))

    def settle(self, root: nn.Module, tp_size: int) -> None:
        """Leave whole a vocabulary that is too small, or whose weight some other module reads too.

        Experts are always divided. If the rest of their layers cannot be, each rank computes all of that.
        """
        if self.experts and (self.unsplittable or any(count % tp_size for count in self.divided)):
            self.columns, self.rows, self.biased, self.heads = [], [], [], []
            self.splits = {
                slot: how for slot, how in self.splits.items() if slot[0] in (*self.embeddings, *self.outputs)
            }
        self.splits |= {slot: how for experts in self.experts.values() for slot, how in experts.splits()}
        slots: dict[int, list[Slot]] = {}
        for module in root.modules():
            for name, parameter in internals.parameters(module).items():
                slots.setdefault(id(parameter), []).append((module, name))
        ends = [*self.embeddings, *self.outputs]
        for (module, name), split in list(self.splits.items()):
            parameter = internals.parameters(module)[name]
            assert parameter is not None
            shared = any(self.splits.get(slot) != split for slot in slots[id(parameter)])
            if module in ends and (shared or part_of(parameter).shape[0] < tp_size):
                self.splits = {slot: how for slot, how in self.splits.items() if slot[0] is not module}
            elif shared:
                raise OptimusError(f"A weight of {self._path} is also used by a module that is not split. Use tp=1.")
        self.embeddings = [module for module in self.embeddings if (module, "weight") in self.splits]
        self.outputs = [module for module in self.outputs if (module, "weight") in self.splits]

    def _find(self, index: int, name: str, option: str) -> tuple[Any, Any]:
        """What ``name`` leads to in a layer, and its parent."""
        *parents, last = name.split(".")
        try:
            parent = reduce(getattr, parents, self.layers[index])
            return getattr(parent, last), parent
        except AttributeError as error:
            raise OptimusError(f"{option}={name!r} is not a path from {self._path}.{index}: {error}.") from None

    def _linears(self, index: int, name: str, module: Any, adapters: str) -> list[nn.Linear]:
        """The linear maps to split for a listed module: itself, or its base and one side of its LoRA adapters."""
        if _is_lora(module):
            return [module.base_layer, *getattr(module, adapters).values()]
        if not _is_linear(module):
            kind = type(module).__name__
            self.unsplittable = f"{self._path}.{index}.{name} is a {kind}, and only nn.Linear and plain LoRA are split."
            return []
        return [module]

    def _split(self, module: nn.Module, split: Split) -> None:
        self.splits[module, "weight"] = split
        if split.dim == 0 and internals.parameters(module).get("bias") is not None:
            self.splits[module, "bias"] = split

    def _add_column(self, index: int, name: str, fused: int) -> None:
        module, parent = self._find(index, name, "column")
        self.columns.append(module)
        if parent is not self.layers[index] and not isinstance(parent, nn.ModuleList | nn.ModuleDict):
            self.regions[parent] = None
        for linear in self._linears(index, name, module, "lora_B"):
            if linear.out_features % fused:
                raise OptimusError(f"column={{{name!r}: {fused}}} does not divide its {linear.out_features} outputs.")
            self._split(linear, Split(0, fused))
            if isinstance(size := getattr(parent, "head_dim", None), int) and module not in self.whole_features:
                self.divided.setdefault(
                    _count_heads(linear.out_features // fused, size, parent), f"heads of {self._path}.{index}.{name}"
                )

    def _add_row(self, index: int, name: str) -> None:
        module, _ = self._find(index, name, "row")
        self.rows.append(module)
        for linear in self._linears(index, name, module, "lora_A"):
            self._split(linear, Split(1))
        if isinstance(module, nn.Module):
            self.biased += [part for part in module.modules() if _is_linear(part) and part.bias is not None]  # type: ignore[misc]

    def _add_heads(self, index: int, name: str) -> None:
        count, parent = self._find(index, name, "heads")
        if not isinstance(count, int) or not isinstance(parent, nn.Module):
            raise OptimusError(f"heads={name!r} must name an integer attribute of a module.")
        self.heads.append((parent, name.rpartition(".")[2]))
        self.divided.setdefault(count, f"heads in {self._path}.{index}.{name}")
