"""The ways in which a call might be divided, judged from its own arguments. Each is checked before it is trusted."""

from torch import Tensor

from optimus_lightning.model.dividing.division import Division, Trim
from optimus_lightning.model.dividing.items import by_items
from optimus_lightning.model.dividing.rows import by_rows
from optimus_lightning.model.trees import Arguments, leaves, pack

__all__ = ["Division", "Trim", "divisions"]


def divisions(arguments: Arguments, elements_per_token: int | None, trim: bool = False) -> list[Division]:
    """The candidates, the best first and the whole call last. Without ``elements_per_token``, they are by rows."""
    tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
    found: list[Division]
    if elements_per_token is None:
        found = list(by_rows(arguments, tensors, trim))
    else:
        found = list(by_items(arguments, tensors, elements_per_token))
    whole = found[0].whole() if found else Division(arguments, [max([1, *map(Tensor.numel, tensors)])])
    opaque = len(pack(arguments).tensors) > len(set(map(id, tensors)))  # as a filled cache or a BlockMask is
    return [whole] if opaque else [*found, whole]
