"""How the ranks of a stage divide one layer: as a ``Layout`` lists it, or as the model's own ``tp_plan`` does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from optimus_lightning.model.experts import Experts, find_experts

HEADS = ("num_heads", "num_key_value_heads")
_COLUMNS = {"colwise": 1, "packed_colwise": 2, "colwise_gather_output": 1}
_ROWS = ("rowwise", "rowwise_split_input")
_WHOLE_FEATURES = ("colwise_gather_output", "rowwise_split_input")
# A weight that is not split has its gradient summed in any case.
_UNSPLIT = ("replicated_with_grad_allreduce", "replicate", "mla_kv_a_proj", "embedding_rowwise", "embedding_colwise")
_PREFIX = "layers.*."


@dataclass
class LayerPlan:
    """Paths are from the layer, and ``column``, ``row`` and ``heads`` are as in :class:`Layout`.

    Attributes:
        whole_features: The columns that give all their outputs to every rank, and the rows that get all their inputs.
        regions: The submodules that see the whole sequence, beside those that hold columns.
        unknown: A style that is not known, and the module that has it.
    """

    column: Mapping[str, int] = field(default_factory=dict)
    row: Sequence[str] = ()
    heads: Sequence[str] = ()
    whole_features: Sequence[str] = ()
    regions: Sequence[str] = ()
    experts: Sequence[Experts] = ()
    unknown: tuple[str, str] | None = None


def has_plan(config: Any) -> bool:
    return any(getattr(config, f"base_model_{kind}_plan", None) for kind in ("tp", "ep"))


def plan_layer(layer: nn.Module, config: Any) -> LayerPlan:
    """A block with experts works on each rank's own tokens. Any other that the plan leaves out may mix tokens."""
    given = (getattr(config, "base_model_tp_plan", None) or {}).items()
    patterns = {key.removeprefix(_PREFIX): style for key, style in given if key.startswith(_PREFIX)}
    experts, sparse = find_experts(layer), set()
    for name, child in layer.named_children():
        sparse |= {name} if any(one.modules[0] in child.modules() for one in experts) else set()
    paths = [path for path, _ in (*layer.named_modules(), *layer.named_parameters()) if path]
    styles = {path: style for path in paths for key, style in patterns.items() if _matches(path, key)}
    styles = {path: style for path, style in styles.items() if path.partition(".")[0] not in sparse}
    # Outside a region, a module whose features are whole treats each token by itself, and may as well stay so.
    styles = {path: style for path, style in styles.items() if "." in path or style not in _WHOLE_FEATURES}
    by_heads = {path.rpartition(".")[0] for path, style in styles.items() if style == "colwise" and "." in path}
    blocks = ((name, child) for name, child in layer.named_children() if name not in sparse and name not in styles)
    return LayerPlan(
        column={path: _COLUMNS[style] for path, style in styles.items() if style in _COLUMNS},
        row=[path for path, style in styles.items() if style in _ROWS],
        heads=[
            f"{path}.{name}" for path in sorted(by_heads) for name in HEADS if name in vars(layer.get_submodule(path))
        ],
        whole_features=[path for path, style in styles.items() if style in _WHOLE_FEATURES],
        regions=[name for name, child in blocks if any(_is_matrix(one) for one in child.children())],
        experts=experts,
        unknown=next(
            ((style, path) for path, style in styles.items() if style not in (*_COLUMNS, *_ROWS, *_UNSPLIT)), None
        ),
    )


def _matches(path: str, pattern: str) -> bool:
    return path.count(".") == pattern.count(".") and fnmatchcase(path, pattern)


def _is_matrix(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | nn.Conv1d) or hasattr(module, "base_layer")
