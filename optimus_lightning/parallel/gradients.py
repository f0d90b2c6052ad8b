"""Sums gradients over the ranks that share a parameter, and measures them."""

from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimus_lightning.parallel.groups import Groups
from optimus_lightning.parallel.residency import Weight
from optimus_lightning.plan.errors import OptimusError

_BUCKET_BYTES = 32 << 20


class Gradients:
    def __init__(self, weights: list[Weight], groups: Groups, device: torch.device) -> None:
        self._groups, self._device = groups, device
        self._held = [(index, weight) for index, weight in enumerate(weights) if groups.stage in weight.stages]
        self._copies = {id(weight.parameter) for _, weight in self._held if groups.stage != min(weight.stages)}

    def take(self) -> list[tuple[nn.Parameter, Tensor]]:
        """Take the gradients off the parameters."""
        taken = [(w.parameter, w.parameter.grad) for _, w in self._held if w.parameter.grad is not None]
        for parameter, _ in taken:
            parameter.grad = None
        return taken

    def reached(self) -> int:
        """A bit for each parameter that has a gradient here."""
        bits = 0
        for index, weight in self._held:
            if weight.parameter.grad is not None:
                if weight.parameter.grad.is_sparse:
                    raise OptimusError(f"{weight.name} has a sparse gradient. Build its module with sparse=False.")
                bits |= 1 << index
        return bits

    def reduce(self, reached: int) -> None:
        """Sum the gradients of the parameters that any rank ``reached``. The others keep ``grad=None``."""
        for stages, group in self._groups.holders.items():
            shared = [w.parameter for index, w in self._held if w.stages == stages and reached >> index & 1]
            works = [dist.all_reduce(_flatten(bucket), group=group, async_op=True) for bucket in _buckets(shared)]
            for work in works:
                work.wait()
            for parameter in shared:
                if not parameter.is_contiguous():  # fused optimizers need the parameter's own strides
                    parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)  # type: ignore[arg-type]

    def norm(self, parameters: Iterable[Tensor]) -> Tensor:
        """The 2-norm over all stages, in which replicas and tied copies count once."""
        gradients = [p.grad for p in parameters if p.grad is not None and id(p) not in self._copies]
        square = torch.zeros((), dtype=torch.float64, device=self._device)
        if gradients:
            wide = torch.float64 if any(gradient.dtype == torch.float64 for gradient in gradients) else torch.float32
            square += torch.stack(torch._foreach_norm(gradients, 2, dtype=wide)).double().square().sum()
        dist.all_reduce(square, group=self._groups.pipeline)
        return square.sqrt().float()


def _buckets(parameters: list[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        bucket: list[nn.Parameter] = []
        size = 0
        for parameter in (parameter for parameter in parameters if parameter.dtype == dtype):
            if bucket and size + parameter.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(parameter)
            size += parameter.nbytes
        yield bucket


def _flatten(bucket: list[nn.Parameter]) -> Tensor:
    """One buffer, of which the bucket's gradients become views."""
    parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in bucket]
    flat = parts[0] if len(parts) == 1 else torch.cat(parts)
    for parameter, part in zip(bucket, flat.split([p.numel() for p in bucket]), strict=True):
        parameter.grad = part.view(parameter.shape)
    return flat
