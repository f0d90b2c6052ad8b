"""Sums gradients over the ranks that share a parameter, measures them, and shards the update that follows."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, reduce

import torch
import torch.distributed as dist
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.distributed.buckets import Bucket, batches, take_flat
from optimus_lightning.distributed.collectives import Wait
from optimus_lightning.distributed.groups import Groups
from optimus_lightning.distributed.weights import Weight
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.parts import Part


class Gradients:
    """Reduce-scatters the buckets' gradients, unless a hook needs them ``whole``, and all-reduces the others.

    Those of 16-bit parameters add up in 32 bits. They are ``rounded`` at the end, unless there are master weights.
    """

    def __init__(self, weights: list[Weight], groups: Groups, device: torch.device) -> None:
        self._groups, self._device = groups, device
        self._held = [(index, weight) for index, weight in enumerate(weights) if groups.stage in weight.stages]
        communicators = {weight.parameter: groups.dp_groups.get(weight.sharing) for _, weight in self._held}
        self._copies = {parameter for parameter, group in communicators.items() if group is not None and group.index}
        self.buckets: list[Bucket] = []
        self.whole, self.rounded, self._reached = True, True, 0
        self._reducing: dict[Bucket, list[Wait]] = {}
        self._kept: list[tuple[nn.Parameter, Tensor]] = []
        self._spans: dict[nn.Parameter, Tensor] = {}  # the gradients of which this rank has only its own span

    def shard(self, parameters: Collection[nn.Parameter]) -> dict[nn.Parameter, Part]:
        """Divide the update of these parameters among their replicas, and return this rank's parts."""
        parts: dict[nn.Parameter, Part] = {}
        chosen = [w for _, w in self._held if w.parameter in parameters and _fits_a_bucket(w.parameter)]
        for llm in (False, True):
            for sharing, communicator in self._groups.dp_groups.items():
                own = {w.parameter: w.part for w in chosen if w.sharing == sharing and w.llm == llm}
                for batch in batches(list(own)):
                    self.buckets.append(Bucket(batch, communicator, llm))
                    spans = zip(batch, self.buckets[-1].spans, strict=True)
                    parts |= {parameter: own[parameter]._replace(span=span) for parameter, span in spans}
        return parts

    def disband(self) -> None:
        buckets, self.buckets, self._spans = self.buckets, [], {}
        for bucket in buckets:
            bucket.disband()

    def reset(self) -> None:
        """Start a window."""
        self._spans, self._reducing, self._reached, self._kept = {}, {}, 0, []

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """The passes of some batches, in which 16-bit parameters add up their gradients in 32 bits.

        Lightning may zero the gradients between two such spans, so they wait off the parameters until ``put_back``.
        """
        with internals.without_subclasses():
            parameters = [weight.parameter for _, weight in self._held]
            narrow = [parameter for parameter in parameters if parameter.dtype in (torch.bfloat16, torch.float16)]
            for parameter in parameters:
                parameter.grad = None
            for parameter in narrow:
                parameter.grad_dtype = torch.float32
            self.put_back()
        try:
            yield
        finally:
            with internals.without_subclasses():
                self.take_off()
                for parameter in narrow:
                    parameter.grad_dtype = None  # any, so that the parameter may be converted later

    def take_off(self) -> None:
        with internals.without_subclasses():
            self._kept = [(w.parameter, w.parameter.grad) for _, w in self._held if w.parameter.grad is not None]
            for parameter, _ in self._kept:
                parameter.grad = None

    def put_back(self) -> None:
        kept, self._kept = self._kept, []
        for parameter, gradient in kept:
            parameter.grad = gradient

    def reached(self) -> int:
        """A bit for each parameter that has had a gradient here in this window."""
        with internals.without_subclasses():
            for index, weight in self._held:
                if (gradient := weight.parameter.grad) is not None:
                    if gradient.is_sparse:
                        raise OptimusError(f"{weight.name} has a sparse gradient. Build its module with sparse=False.")
                    self._reached |= 1 << index
        return self._reached

    def late(self) -> bool:
        """Whether a parameter has got more gradient since its sum was started, so that it must be summed again."""
        return any(parameter.grad is not None for bucket in self._reducing for parameter in bucket.parameters)

    def start(self, llm: bool, again: bool = False) -> None:
        """Start to sum the LLM's buckets, or all. Each rank does so as often as the others, whatever has failed."""
        for bucket in reversed(self.buckets):  # the LLM's last layers first
            if (again or bucket not in self._reducing) and (bucket.llm or not llm):
                self._start(bucket)

    @contextmanager
    def summing(self) -> Iterator[None]:
        """For the LLM's last backward: each bucket's sum starts once that has passed it, in the order of ``start``."""
        waiting = [bucket for bucket in self.buckets if bucket.llm and bucket not in self._reducing]
        missing = {bucket: {id(p) for p in bucket.parameters if p.requires_grad} for bucket in waiting}
        places = {id(weight.parameter): index for index, weight in self._held}

        def arrived(bucket: Bucket, parameter: Tensor) -> None:
            if parameter.grad is not None and not parameter.grad.is_sparse:
                self._reached |= 1 << places[id(parameter)]
                missing[bucket].discard(id(parameter))
            while waiting and not missing[waiting[-1]]:
                self._start(waiting.pop())

        with ExitStack() as stack:
            for bucket in waiting:
                for parameter in (p for p in bucket.parameters if p.requires_grad):
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(arrived, bucket)))
            yield

    def _start(self, bucket: Bucket) -> None:
        for parameter in (p for p in bucket.parameters if p.grad is not None and p.grad.is_sparse):
            parameter.grad = None  # `reached` has refused it
        self._reducing.setdefault(bucket, []).append(bucket.reduce(self.whole))

    def finish(self, reached: int, late: bool, scale: float) -> None:
        """Complete and scale the sums for the parameters that any rank ``reached``. The others keep ``grad=None``."""
        with internals.without_subclasses():
            self.start(llm=False, again=late)
            self._finish(reached, scale)

    def _finish(self, reached: int, scale: float) -> None:
        wanted = {weight.parameter: weight for index, weight in self._held if reached >> index & 1}
        for parameter in (p for p in wanted if p.dtype in (torch.bfloat16, torch.float16)):
            parameter.grad_dtype = None  # it takes a gradient of either width
        loose, sums = wanted.keys() - {p for bucket in self.buckets for p in bucket.parameters}, []
        for sharing, communicator in self._groups.dp_groups.items():
            for batch in batches([p for p, weight in wanted.items() if p in loose and weight.sharing == sharing]):
                sums.append((batch, communicator.all_reduce(take_flat(batch, sum(p.numel() for p in batch)))))
        for parameter in loose:
            if parameter.grad is not None:  # no other rank holds it
                self._assign(parameter, parameter.grad.mul_(scale))
        while self._reducing:
            bucket = next(iter(self._reducing))
            summed = reduce(Tensor.add_, (wait() for wait in self._reducing.pop(bucket))).mul_(scale)
            summed = summed.to(bucket.parameters[0].dtype) if self.rounded else summed
            for parameter, gradient in zip(bucket.parameters, bucket.gradients(summed, self.whole), strict=True):
                if parameter in wanted and self.whole:
                    self._assign(parameter, gradient)
                elif parameter in wanted:
                    self._spans[parameter] = gradient
        for batch, wait in sums:
            for parameter, part in zip(batch, wait().mul_(scale).split([p.numel() for p in batch]), strict=True):
                self._assign(parameter, part.view(parameter.shape))

    def _assign(self, parameter: nn.Parameter, gradient: Tensor) -> None:
        if not parameter.is_contiguous():  # fused optimizers need the parameter's own strides
            gradient = torch.empty_like(parameter, dtype=gradient.dtype).copy_(gradient)
        parameter.grad = gradient.to(parameter.dtype) if self.rounded else gradient

    def local(self, parameters: Iterable[nn.Parameter]) -> list[Tensor]:
        """The gradients on which this rank's update of these parameters depends."""
        found = (self._spans.get(p) if p.grad is None else p.grad for p in parameters)
        return [gradient for gradient in found if gradient is not None and gradient.numel()]

    def norm(self, parameters: Iterable[nn.Parameter]) -> Tensor:
        """The 2-norm over all ranks, in which replicas and tied copies count once."""
        gradients = self.local(p for p in parameters if p in self._spans or p not in self._copies)
        square = torch.zeros((), dtype=torch.float64, device=self._device)
        if gradients:
            wide = torch.float64 if any(gradient.dtype == torch.float64 for gradient in gradients) else torch.float32
            square += torch.stack(internals.foreach_norm(gradients, 2, dtype=wide)).double().square().sum()
        dist.all_reduce(square)
        return square.sqrt().float()

    def are_finite(self) -> bool:
        """On all ranks. It waits for the device."""
        with internals.without_subclasses():
            return bool(self.norm([weight.parameter for _, weight in self._held]).isfinite())

    def drop(self) -> None:
        with internals.without_subclasses():
            self._spans = {}
            for _, weight in self._held:
                weight.parameter.grad = None

    def narrowed(self) -> ExitStack:
        """Until the result is closed, an optimizer sees only this rank's spans."""
        with ExitStack() as stack:
            for bucket in self.buckets:
                stack.callback(bucket.narrow(self._spans))
            return stack.pop_all()

    def share_weights(self) -> None:
        """The encoders' go first, so that they can work while the LLM's are on their way."""
        self._spans = {}
        for bucket in self.buckets:
            bucket.share_weights()

    def await_weights(self, llm: bool = True) -> None:
        for bucket in self.buckets:
            if llm or not bucket.llm:
                bucket.await_weights()


def _fits_a_bucket(parameter: nn.Parameter) -> bool:
    plain = type(parameter) is nn.Parameter and parameter.is_contiguous() and parameter.is_floating_point()
    return plain and parameter.requires_grad and parameter.numel() > 0
