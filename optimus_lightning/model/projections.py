"""Finds the column and row modules of Hugging Face layers by their names."""

from typing import Any

from torch import nn

_COLUMNS = dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "fc1", "linear_fc1"), 1) | {"qkv": 3}
_ROWS = ("o_proj", "out_proj", "proj", "down_proj", "fc2", "linear_fc2")
_HEADS = ("num_heads", "num_key_value_heads")
_STYLES = ("colwise", "rowwise", "replicated_with_grad_allreduce")


def projections(layers: Any, config: Any = None) -> dict[str, Any]:
    """``column``, ``row`` and ``heads`` for a layout. None of them, if the layers hold a matrix of another kind."""
    if any(style not in _STYLES for style in (getattr(config, "base_model_tp_plan", None) or {}).values()):
        return {}
    found = [_in_layer(layer) for layer in layers]
    return found[0] if all(entry == found[0] for entry in found) else {}


def _in_layer(layer: nn.Module) -> dict[str, Any]:
    names = {path: path.rpartition(".")[2] for path, _ in layer.named_modules() if path.count(".") < 2}
    column = {path: _COLUMNS[name] for path, name in names.items() if name in _COLUMNS}
    row = [path for path, name in names.items() if name in _ROWS]
    covered = tuple(f"{path}." for path in (*column, *row))
    if not row or any(p.ndim > 1 and not path.startswith(covered) for path, p in layer.named_parameters()):
        return {}
    heads = [f"{path}.{name}" for path, child in layer.named_children() for name in _HEADS if name in vars(child)]
    return {"column": column, "row": row, "heads": heads} if column else {}
