"""What the checks of an unlisted model share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.packing import pack
from optimus_lightning.model.patching import patched
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM

# Relative errors that rounding stays under when only the batch's shape changes. CUDA's convolutions use TF32.
_FULL_PRECISION, _HALF_PRECISION = 2e-3, 5e-2


@contextmanager
def quietly(anatomy: Anatomy) -> Iterator[None]:
    """Run the model with no graph, no dropout and no change to running statistics."""
    modules = (module for module in anatomy.root.modules() if module is not anatomy.root)
    with torch.no_grad(), patched((module, "training", False) for module in modules):
        yield


def same_shapes(actual: Any, expected: Any) -> bool:
    return [tensor.shape for tensor in pack(actual).tensors] == [tensor.shape for tensor in pack(expected).tensors]


def agree(actual: Any, expected: Any, anatomy: Anatomy) -> bool:
    """Whether two values hold the same tensors up to rounding. Call it under the autocast that computed them."""
    half = any(parameter.element_size() < 4 for parameter in anatomy.root.parameters())

    def close(ours: Tensor, theirs: Tensor) -> bool:
        if not theirs.is_floating_point():
            return torch.equal(ours, theirs)
        tolerance = _HALF_PRECISION if half or torch.is_autocast_enabled(theirs.device.type) else _FULL_PRECISION
        ours, theirs = ours.float().nan_to_num(), theirs.float().nan_to_num()
        return bool((ours - theirs).norm() <= tolerance * theirs.norm())

    return same_shapes(actual, expected) and all(map(close, pack(actual).tensors, pack(expected).tensors))


def wrong_guess(anatomy: Anatomy, name: str, cause: str) -> OptimusError:
    first = anatomy.layers[LLM][0]
    layers = next(path for path, module in anatomy.root.named_modules() if module is first).rpartition(".")[0]
    return OptimusError(
        f"The model is not of a listed family, and failed the check on its first batch: {cause}. To keep its batches "
        f"and encoder calls whole, pass layout=Layout(layers={layers!r}, encoders={{{name!r}: "
        f"Encoder(module={anatomy.encoders[name].path!r})}}) and set microbatch_size= to the batch's size."
    )
