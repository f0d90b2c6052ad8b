"""One attempt at a call: its microbatches on their way out, their results on the way in, and the gradients of both."""

from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.errors import OptimusError
from optimus_lightning.model import host_values
from optimus_lightning.model.dividing import Division
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.sizes import VIDEOS
from optimus_lightning.model.state import Changes
from optimus_lightning.model.trees import Packed, pack
from optimus_lightning.runtime.deferred import Deferred
from optimus_lightning.runtime.messages import NO_GRADIENT, Job, StageOutput
from optimus_lightning.runtime.shortcuts import Shortcuts, Verdict, title
from optimus_lightning.schedule.placement import LLM


class CallShape(NamedTuple):
    """What scheduling needs to know of a call, real or expected."""

    part: str
    backward: bool
    divides: bool
    sizes: Sequence[float]  # the tokens of each row or item
    lengths: Sequence[int] | None = None  # those of each row without its padding, the longest first, if that is trimmed
    of_videos: bool = False

    @property
    def inputs(self) -> str:
        """Its key among the ``items`` of a batch's ``Guess``."""
        return self.part + VIDEOS * self.of_videos

    def bounds(self, shortcuts: Shortcuts, count: int | None = None) -> list[tuple[int, int]]:
        """The ranges of its microbatches. There are ``count`` at most, unless the user has set their size."""
        units = len(self.sizes)
        if not self.divides:
            return [(0, units)]
        if self.part == LLM:
            return shortcuts.microbatches(tuple(self.lengths or map(round, self.sizes)), count)
        count = min(count or 1, units)
        return list(pairwise(units * index // count for index in range(count + 1)))

    def tokens(self, start: int, stop: int) -> float:
        return sum(self.sizes[start:stop]) if self.lengths is None else (stop - start) * max(self.lengths[start:stop])


class _Received(torch.autograd.Function):
    """Ends the step's own graph at a result, and keeps the gradient that arrives there. It holds none of the data."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, sink: "_Sink", tensors: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.sink = sink
        ctx.set_materialize_grads(False)
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, ...]:
        ctx.sink.add(gradients)
        return None, None, None


class _Sink:
    accepting = False  # only in our own backward, as no other would go on through the part

    def __init__(self, part: str, tensors: Sequence[Tensor]) -> None:
        self._part, self.places = part, [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
        self.gradients: list[Tensor | None] = [None] * len(tensors)

    def add(self, gradients: Sequence[Tensor | None]) -> None:
        if not _Sink.accepting:
            cause = f"The step calls backward() through a result of {title(self._part)}, whose graph is on other ranks."
            raise OptimusError(f"{cause} Return the loss instead.")
        for place, gradient in zip(self.places, gradients, strict=True):
            if gradient is not None:
                earlier = self.gradients[place]
                self.gradients[place] = gradient if earlier is None else earlier + gradient


def backward_in_step(tensors: list[Tensor], gradients: list[Tensor], retain: bool) -> None:
    """Run a backward through the step's own code, as far as the results of its calls."""
    _Sink.accepting = True
    try:
        torch.autograd.backward(tensors, gradients, retain_graph=retain)
        while Deferred.stranded:
            torch.autograd.backward(*Deferred.stranded.pop(0), retain_graph=True)
    finally:
        _Sink.accepting = False
        Deferred.stranded.clear()


class Dispatch:
    """The step makes it, the worker sends and answers it, and later runs its backward.

    Attributes:
        kind: What its check holds for.
        verdict: That of the check, or None if this attempt carries the check.
        lengths: The untrimmed length and that of its shortest microbatch, or zeros if it is not trimmed.
        abandoned: Whether the step has thrown its result away, and called again.
    """

    def __init__(self, job: Job, division: Division, given: Changes, kind: Hashable, shortcuts: Shortcuts) -> None:
        self._job, self._division, self._given, self._shortcuts = job, division, given, shortcuts
        trim, of_videos = division.trim, str(job.entry).endswith("get_video_features")
        sizes = division.sizes, trim and trim.lengths
        self.shape = CallShape(job.part, job.numerics.grad, division.divides, *sizes, of_videos)
        self.pieces: list[list[int]] = []
        self.units = division.units
        self.kind, self.trim, self.count, self.lengths = kind, trim, 0, (0, 0)
        self.verdict: Verdict | None = None
        self.answers: Sequence[Packed] = ()
        self.abandoned = False
        self._sent: list[Sequence[Tensor]] = []
        self._sinks: list[_Sink] = []

    @property
    def is_whole(self) -> bool:
        return self.count == 1 and self.trim is None

    @property
    def checked(self) -> Hashable:
        """What a check of this attempt shows. Only one that cuts a video shows that its frames are independent."""
        return self.kind, self.count > 1, any(ours[-1] == theirs[0] for ours, theirs in pairwise(self.pieces))

    def send(self, bounds: list[tuple[int, int]]) -> list[Packed]:
        """A message for each microbatch."""
        job, division, self.count = self._job, self._division, len(bounds)
        if self.trim is not None:
            self.lengths = self.trim.columns, self.trim.lengths[bounds[-1][0]]
        self.pieces = [own for ends in bounds if (own := division.pieces(*ends))]
        self.verdict = self._shortcuts.verdict(self.checked, self.lengths)
        job = job._replace(inspect=self.verdict is None, tentative=self.verdict is None and not self.is_whole)
        outputs = []
        for start, stop in bounds:
            with torch.set_grad_enabled(job.numerics.grad), host_values.reading():
                arguments = job.arguments if self.is_whole else pack((division.take(start, stop), self._given))
            sizes: dict[str, Any] = {"tokens": self.shape.tokens(start, stop), "units": stop - start}
            sizes["twins"] = host_values.twins_of(arguments.tensors)
            outputs.append(StageOutput(job._replace(arguments=arguments, seed=mix(job.seed, start), **sizes)))
        if job.tentative:
            jobs = [job._replace(tentative=False), *(output.job for output in outputs if output.job is not None)]
            quiet = job.numerics._replace(grad=False)
            detached = (one._replace(arguments=one.arguments.map(Tensor.detach), numerics=quiet) for one in jobs)
            outputs[0].checks = list(map(StageOutput, detached))
        messages = [pack(output) for output in outputs]
        self._sent = [[t if t.requires_grad else None for t in message.tensors] for message in messages]  # type: ignore[misc]
        del self._job, self._division, self._given
        return messages

    def receive(self) -> list[StageOutput]:
        """The answers, as part of the step's graph. The step may edit them, so one that is not joined is copied."""
        outputs, answers, self.answers = [], self.answers, ()
        for structure, received in answers:
            self._sinks.append(sink := _Sink(self.shape.part, received))
            tensors = [tensor.detach().clone() if self.is_whole else tensor.data for tensor in received]
            if sink.places:
                anchor = torch.empty(0, device="cpu", requires_grad=True)
                linked = _Received.apply(anchor, sink, [tensors[place] for place in sink.places])
                for place, tensor in zip(sink.places, linked, strict=True):
                    tensors[place] = tensor
            outputs.append(Packed(structure, tensors).unpack())
        return outputs

    def gradients(self) -> list[Packed]:
        """Those of each answer, once the step's backward has passed them."""
        messages = [pack(sink.gradients) if not self.abandoned else NO_GRADIENT for sink in self._sinks]
        self._sinks = []
        return messages

    def backward(self, messages: Sequence[Packed]) -> None:
        """Go on from the call's arguments. Earlier calls' arguments may share their graph, so that is retained."""
        sent, self._sent = self._sent, []
        pairs = []
        for tensors, message in zip(sent, messages, strict=False):
            pairs += [pair for pair in zip(tensors, message.unpack() or (), strict=False) if pair[1] is not None]
        if pairs:
            backward_in_step([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs], retain=True)
