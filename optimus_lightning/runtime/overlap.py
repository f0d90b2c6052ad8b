"""Lets encoder work run while the LLM's data-parallel collectives are in flight, and measures how long those take."""

from optimus_lightning.distributed.buckets import summing_dtype
from optimus_lightning.distributed.gradients import Gradients
from optimus_lightning.runtime.profiler import Mark, Profiler

_FIRST, _EVERY = 2, 128  # the updates after which the gather is waited for at once, to time it


class Overlap:
    """Puts off the wait for updated weights. ``seconds`` are those of the LLM's all-gather and reduction."""

    def __init__(self, gradients: Gradients, enabled: bool) -> None:
        self._gradients, self._enabled = gradients, enabled
        self._updates = 0
        self._awaited = {False, True}
        self._seconds = (0.0, 0.0)
        self._timed: tuple[Profiler, Mark, Mark, float] | None = None  # a gather, and the size of a sum against it

    @property
    def seconds(self) -> tuple[float, float]:
        if self._timed is not None and self._timed[0].reached(self._timed[2]):
            (profiler, start, end, ratio), self._timed = self._timed, None
            self._seconds = (gather := profiler.between(start, end)), gather * ratio
        return self._seconds

    def share_weights(self, profiler: Profiler) -> None:
        """Start to gather the weights that an optimizer step has just updated."""
        gradients, timed = self._gradients, self._updates < _FIRST or self._updates % _EVERY == 0
        gradients.share_weights()
        self._updates, self._awaited = self._updates + 1, set()
        if timed or not self._enabled:
            self.await_weights(profiler, llm=False)
            start = profiler.mark()
            self.await_weights(profiler, llm=True)
            if timed and (llm := [bucket.parameters[0] for bucket in gradients.buckets if bucket.llm]):
                self._timed = profiler, start, profiler.mark(), summing_dtype(llm[0]).itemsize / llm[0].element_size()

    def await_weights(self, profiler: Profiler, llm: bool) -> None:
        """Wait for the weights that an encoder task needs, or for all."""
        if llm not in self._awaited and self._gradients.buckets:
            self._awaited |= {False, llm}
            with profiler.span("dp_gather"):
                self._gradients.await_weights(llm)
