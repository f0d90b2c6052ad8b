"""Computes a head's logits only where the loss has a label, and in slices, unless the step reads them."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial, reduce
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.host_values import upload
from optimus_lightning.model.modes import Numerics
from optimus_lightning.model.trees import ELEMENTWISE, Function, function_name, tensors_in
from optimus_lightning.model.watched import METADATA
from optimus_lightning.runtime.deferred import SHAPE_AND_DTYPE, Deferred, Registry, reshaped_tokens, resolve

GRADIENT_READERS = frozenset({"register_hook", "retain_grad"})
_SLICE = 1 << 24  # logits in a slice, or as many as the head has weights if that is more


class Heads:
    """Watches one step for products with a matrix that has a row for each token of a vocabulary.

    Attributes:
        read: Whether the step has needed any of their logits for more than a cross-entropy.
        skipped_flops: Those of the products at positions without a label, in both passes.
    """

    def __init__(self, vocabularies: frozenset[int], registry: Registry) -> None:
        self._vocabularies, self.registry, self._weights = vocabularies, registry, set[int]()
        self.read, self.skipped_flops = False, 0

    def intercept(self, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The result of a torch function, if it is put off. Logits must not outlast a change to their weight."""
        is_head = func is F.linear and not kwargs and len(args[1]) in self._vocabularies
        if is_head and not self.read and _can_wait(*args[:2]):
            self._weights.update(map(id, tensors_in(args[1:])))
            return Logits.of_head(self, *args)
        uses_weight = self._weights and args and not self._weights.isdisjoint(map(id, tensors_in(args[0])))
        if uses_weight and (function_name(func) not in METADATA):
            for logits in [reference() for reference in self.registry]:
                resolve(logits if isinstance(logits, Logits) else None)
        return None


def _can_wait(hidden: Tensor, weight: Tensor) -> bool:
    """Checkpointed code would run again without the watch."""
    plain = weight.ndim == 2 and hidden.ndim > 1 and hidden.layout == torch.strided and not hidden.is_nested
    trains = torch.is_grad_enabled() and (hidden.requires_grad or weight.requires_grad)
    return plain and trains and internals.saved_tensors_hooks(True) is None and not internals.functorch_is_active()


class _Head(NamedTuple):
    """``steps`` make logits of any rows of ``hidden``: the product, and what treats each logit by itself."""

    heads: Heads
    hidden: Tensor
    steps: tuple[Callable[[Tensor], Tensor], ...]
    flops_per_row: int
    losses: list[None]  # an entry for each cross-entropy that has been taken without the whole logits

    def logits(self, hidden: Tensor) -> Tensor:
        return reduce(lambda value, step: step(value), self.steps, hidden)


class Logits(Deferred):
    """A head's result that has not been computed. It follows what a step does on the way to a cross-entropy.

    Any other use computes it whole, by the step's own operations.
    """

    _head: _Head
    _rows: Tensor  # for each position its row of the hidden state, on the host and with a last dimension of 1
    _classes_second: bool  # after the transposition that a cross-entropy over sequences takes

    @classmethod
    def of_head(cls, heads: Heads, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> "Logits":
        passes, own = 1 + hidden.requires_grad + weight.requires_grad, hidden.clone()  # the step may edit its own
        product = _as_now(lambda rows: F.linear(rows, weight, bias), hidden.device)
        head = _Head(heads, own.reshape(-1, hidden.shape[-1]), (product,), 2 * passes * weight.numel(), [])
        rows = torch.arange(prod(hidden.shape[:-1]), device="cpu").view(*hidden.shape[:-1], 1)
        return cls._make(partial(product, own), head, rows)

    @classmethod
    def _make(cls, compute: Callable[[], Tensor], head: _Head, rows: Tensor, classes_second: bool = False) -> "Logits":
        def fetch() -> Tensor:
            head.heads.read, checkpointed = True, internals.saved_tensors_hooks(True) is not None
            # A recomputation will find the value there, so this is no part of a checkpointed function.
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same) if checkpointed else nullcontext():
                return resolve(compute())

        hidden = head.hidden
        with torch.no_grad():
            like = head.logits(torch.empty(0, hidden.shape[1], dtype=hidden.dtype, device=hidden.device)).detach()
        shape = [*rows.shape[:-1]]
        shape.insert(1 if classes_second else len(shape), like.shape[1])
        logits = cls.of(fetch, head.heads.registry, like, shape, SHAPE_AND_DTYPE)
        logits._head, logits._rows, logits._classes_second = head, rows, classes_second
        return logits

    def before_use(self, name: str) -> None:
        if name in GRADIENT_READERS and self._head.losses:
            raise OptimusError(
                f"The step calls {name}() on logits after their loss, which was computed without them. Make that call "
                "in training_step or in one of the module's methods, where set-up sees it."
            )

    def follow(self, name: str, func: Any, args: Any, kwargs: Any) -> Tensor | None:
        head, rows, others = self._head, self._rows, list(tensors_in((args, kwargs)))
        if any(isinstance(t, Deferred) for t in others) or internals.saved_tensors_hooks(True) is not None:
            return None
        if func is F.cross_entropy:
            fits = (self.ndim == 2 or self._classes_second) and args[0].shape == rows.shape[:-1]
            return self._cross_entropy(*args, **kwargs) if fits and not args[0].is_floating_point() else None
        if self._classes_second or not torch.is_grad_enabled():
            return None
        step, device = _as_now(lambda value: func(value, *args, **kwargs), self.device), self.device
        if name in ELEMENTWISE and name not in ("dropout", "detach") and not others:
            moves = name == "to" and step(torch.empty(0, dtype=self.dtype, device=device)).device != device
            return None if moves else self._derive(step, head._replace(steps=(*head.steps, step)), rows)
        if self.ndim == 3 and name in ("transpose", "permute", "mT") and not kwargs:
            swaps = func(torch.empty(1, 2, 3, device="meta"), *args).shape == (1, 3, 2)
            return self._derive(step, head, rows, classes_second=True) if swaps else None
        if (moved := reshaped_tokens(self, rows, name, func, args, kwargs)) is None:
            return None
        if name == "__getitem__" and others:  # a selection is a copy, so reading it needs no other position
            return self._make(lambda: head.logits(head.hidden[moved[..., 0]]), head, moved)
        return self._derive(step, head, moved)

    def _derive(self, step: Function, head: _Head, rows: Tensor, classes_second: bool = False) -> "Logits":
        return self.adopt(self._make(lambda: step(self.value()), head, rows, classes_second))

    def _cross_entropy(self, target: Tensor, **options: Any) -> Tensor | None:
        head, reduction = self._head, options.pop("reduction")
        if options["size_average"] is not None or options["reduce"] is not None:
            return None
        places = (target.reshape(-1) != options["ignore_index"]).nonzero()[:, 0]
        rows = upload(self._rows.reshape(-1)[places.cpu()], self.device)
        hidden, targets = head.hidden[rows], target.reshape(-1)[places]
        if isinstance(hidden, Deferred):  # a label lies where padding was trimmed
            hidden = hidden.value()
        head.heads.skipped_flops += 0 if head.losses else (len(head.hidden) - len(places)) * head.flops_per_row
        head.losses.append(None)

        def losses(hidden: Tensor, targets: Tensor, reduction: str = "none") -> Tensor:
            return F.cross_entropy(head.logits(hidden), targets, reduction=reduction, **options)

        size = max(hidden.shape[1], _SLICE // (self.shape[1 if self._classes_second else -1]))
        if len(places) <= size and reduction != "none":
            return losses(hidden, targets, reduction)
        *earlier, last = zip(hidden.split(size), targets.split(size), strict=True)
        found = torch.cat([*(checkpoint(losses, *each, use_reentrant=False) for each in earlier), losses(*last)])
        if reduction == "none":
            return found.new_zeros(target.numel()).index_copy(0, places, found).view(target.shape)
        count = len(places) if options["weight"] is None else options["weight"][targets].sum()
        return found.sum() if reduction == "sum" else found.sum() / count


def _as_now(function: Function, device: torch.device) -> Function:
    """The function under the grad mode and autocast that hold now, whenever it is called."""
    numerics = Numerics.now(device)

    def call(*args: Any) -> Any:
        with numerics.applied(device):
            return function(*args)

    return call


def _same(tensor: Tensor) -> Tensor:
    return tensor
