"""Finds the fused experts of a Transformers layer: one module whose weights each hold a matrix for every expert."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from optimus_lightning.model.parts import Split, part_of
from optimus_lightning.model.state import package_of

_ACTIVE = ("top_k", "num_experts_per_tok", "moe_k", "top_k_experts", "moe_topk")


class Experts(NamedTuple):
    """They are called with the tokens, each token's experts, and its weights for those.

    Attributes:
        modules: peft's wrappers, the outermost first, and then the experts themselves.
        active: How many of them each token goes to.
    """

    modules: tuple[Any, ...]
    active: int

    @property
    def number(self) -> int:
        return part_of(next(self.modules[-1].parameters())).shape[0]

    @property
    def shares(self) -> int:
        """What the number of ranks must divide. peft takes a single expert for a plain matrix, so it needs pairs."""
        return self.number if len(self.modules) == 1 else self.number // 2 if self.number % 2 == 0 else 1

    def splits(self) -> Iterator[tuple[tuple[nn.Module, str], Split]]:
        """How each weight divides by experts. A LoRA adapter has them along the rows of A, and the columns of B."""
        *wrappers, fused = self.modules
        yield from (((fused, name), Split(0)) for name, _ in fused.named_parameters(recurse=False))
        for wrapper in wrappers:
            for adapter, rank in wrapper.r.items():
                yield (wrapper.lora_A[adapter], "weight"), Split(0)
                yield (wrapper.lora_B[adapter], "weight"), Split(1, fused=rank)


def find_experts(block: nn.Module) -> list[Experts]:
    """Only Transformers' own blocks count, as other code may compute a router's loss from the tokens that it sees."""
    found = []
    for parent in (module for module in block.modules() if package_of(type(module)) == "transformers"):
        for child in parent.children():
            chain: list[Any] = [child]
            while hasattr(chain[-1], "base_layer") and hasattr(chain[-1], "parameter_name"):
                chain.append(chain[-1].base_layer)
            if _is_fused(chain[-1]):
                owners = (*parent.modules(), getattr(chain[-1], "config", None))
                counts = (getattr(owner, name, None) for name in _ACTIVE for owner in owners)
                found.append(
                    Experts(tuple(chain), next((n for n in counts if isinstance(n, int)), chain[-1].num_experts))
                )
    return found


def _is_fused(module: nn.Module) -> bool:
    if not isinstance(count := getattr(module, "num_experts", None), int):
        return False
    own, shapes = list(module.parameters(recurse=False)), [part_of(p).shape for p in module.parameters()]
    stacked = len(own) == len(shapes) and all(shape[:1] == (count,) for shape in shapes) and 3 in map(len, shapes)
    return stacked and len(inspect.signature(type(module).forward).parameters) == 4
