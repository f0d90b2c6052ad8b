"""What linear modules do inside tasks: they share their weights' casts, and compute weight gradients by themselves.

In a split backward, they pass the gradient on at once and compute that of their weight when told to. Otherwise they add
it to ``grad`` within the product, which spares a temporary and a pass over it for each microbatch.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import Route, patched
from optimus_lightning.model.trees import Arguments, Function
from optimus_lightning.runtime.casts import Casts
from optimus_lightning.runtime.routing import current_handler

_WORTH_FUSING = 1 << 16  # values in a weight, below which a custom function costs more than it spares


class Postponed(NamedTuple):
    """What one weight's gradient is made from. ``versions`` show whether anything has edited the two since."""

    weight: Tensor
    inputs: Tensor
    gradient: Tensor
    versions: tuple[int, int]

    @torch.no_grad()
    def compute(self) -> None:
        weight, inputs, gradient, versions = self
        if versions != (internals.version(inputs), internals.version(gradient)):
            raise OptimusError(
                "A backward edits a linear module's input or gradient in place, so the gradient of its weight cannot "
                "be put off. Use schedule='optimus'."
            )
        if weight.grad is None:
            weight.grad = gradient.t().mm(inputs).to(weight.grad_dtype or weight.dtype)
        elif weight.grad.dtype == inputs.dtype and not weight.grad.is_sparse:
            weight.grad.addmm_(gradient.t(), inputs)  # which also spares a temporary of the weight's size
        else:
            weight.grad.add_(gradient.t().mm(inputs))


class Linears:
    """It changes only plain ``nn.Linear`` modules. All other weights get their gradients as usual."""

    def __init__(self, root: nn.Module, fuses: bool) -> None:
        self._root, self._fuses, self.casts = root, fuses, Casts()
        self._others: list[nn.Parameter] = []
        self._unreached: list[nn.Parameter] = []
        self.queue: deque[Postponed] | None = None

    def routes(self) -> list[Route]:
        modules = list(self._root.modules())
        compiled = (m for m in modules if internals.compiled_call(m) or hasattr(m, internals.uncompiled_module.name))
        skipped = {inner for module in compiled for inner in module.modules()}
        linears = {m: None for m in modules if type(m) is nn.Linear and m not in skipped and "forward" not in vars(m)}
        self._others = [p for m in modules if m not in linears for _, p in m.named_parameters(recurse=False)]
        return [(linear, "forward", partial(self._forward, linear)) for linear in linears]

    @contextmanager
    def in_batch(self) -> Iterator[None]:
        """Weights may still be on their way from other replicas, and looking at them must not wait."""
        with internals.without_subclasses():
            self._unreached = [p for p in self._others if p.requires_grad and not p.is_meta]
        try:
            yield
        finally:
            self.casts.clear()

    @contextmanager
    def postponing(self, queue: deque[Postponed]) -> Iterator[None]:
        """Enter it for a forward, and again for its backward, which then fills ``queue``."""
        with patched([(self, "queue", queue)]):
            yield
        if queue:
            with internals.without_subclasses():
                self._separate(queue)

    def _separate(self, queue: deque[Postponed]) -> None:
        """Autograd may make a view of a queued gradient a parameter's first ``grad``, and would then add to it."""
        if reached := [p for p in self._unreached if p.grad is not None]:
            self._unreached = [p for p in self._unreached if p.grad is None]
            queued = {entry.gradient.untyped_storage().data_ptr() for entry in queue}
            for parameter, gradient in ((p, p.grad) for p in reached):
                if gradient is not None and not gradient.is_sparse and gradient.untyped_storage().data_ptr() in queued:
                    parameter.grad = gradient.clone()

    def _forward(self, linear: nn.Linear, real: Function, call: Arguments) -> Tensor:
        weight, bias, (input,) = linear.weight, linear.bias, call.args or call.kwargs.values()
        if torch.compiler.is_compiling() or not current_handler().runs_task or internals.functorch_is_active():
            return real(input)
        cast = self.casts.of(weight)
        wanted = self.queue is not None or (self._fuses and weight.numel() >= _WORTH_FUSING)
        if not (wanted and _is_plain(input, weight)):
            return real(input) if cast is weight else F.linear(input, cast, bias)
        if torch.is_autocast_enabled(input.device.type) and weight.dtype != torch.float64:
            input = input.to(torch.get_autocast_dtype(input.device.type))
        return _Linear.apply(input, weight, bias, (self, cast))


def _is_plain(inputs: Tensor, weight: Tensor) -> bool:
    """Checkpointed code is left alone: a queue would hold on to the very activations that it is meant to drop."""
    dense = type(inputs) is Tensor and inputs.layout == torch.strided and not (inputs.is_nested or inputs.is_meta)
    trained = type(weight) is nn.Parameter and weight.requires_grad and weight.is_floating_point()
    if not (dense and trained) or internals.tensor_hooks(weight) or internals.accumulation_hooks(weight):
        return False
    in_forward = torch.is_grad_enabled() and internals.current_graph_task() < 0
    return in_forward and internals.saved_tensors_hooks(True) is None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, rest: tuple[Linears, Tensor]) -> Tensor:
        ctx.linears, cast = rest
        ctx.save_for_backward(inputs, weight, cast)
        # The result may be a view, which a custom function's caller could not edit in place.
        return F.linear(inputs, cast, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight, cast), queue = ctx.saved_tensors, ctx.linears.queue
        rows, flat = gradient.reshape(-1, weight.shape[0]), inputs.reshape(-1, weight.shape[1])
        to_inputs = rows.mm(cast.to(rows.dtype)).view(inputs.shape) if ctx.needs_input_grad[0] else None
        to_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        # A step may take gradients of its own with autograd.grad(), and in the last backward hooks start the sums.
        if torch.is_grad_enabled() or not internals.backward_is_whole() or internals.accumulation_hooks(weight):
            return to_inputs, rows.t().mm(flat), to_bias, None
        work = Postponed(weight, flat.detach(), rows, (internals.version(flat), internals.version(rows)))
        work.compute() if queue is None else queue.append(work)
        return to_inputs, None, to_bias, None
