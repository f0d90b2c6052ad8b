"""Checks what was guessed about an unlisted model against the model itself, before the guess shapes an update.

Each rank checks its own batches, and needs no other: it holds the whole encoder, the embedding is replaced by zeros,
and the LLM's layers pass their input on. Divided encoder calls are checked where they are divided.
"""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.batches import fields_of, weigh
from optimus_lightning.model.guesses import agree, quietly, same_shapes, wrong_guess
from optimus_lightning.model.items import Call
from optimus_lightning.model.packing import pack
from optimus_lightning.model.patching import patched
from optimus_lightning.model.placeholders import tensors_in
from optimus_lightning.model.standins import Function, Handler, Stop
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM
from optimus_lightning.runtime.tools import Step, Tools
from optimus_lightning.runtime.window import Loaded


class _Hollow(Handler):
    """Runs the real encoder and no other listed part, and keeps the features that the first ``watched`` layers get."""

    def __init__(self, anatomy: Anatomy, trimmed: bool, watched: int) -> None:
        self.anatomy, self.trimmed, self.watched = anatomy, trimmed, watched
        self.seen: list[Tensor] = []

    def first(self, path: str, real: Function, call: Call) -> Any:
        ids, weight = next(tensors_in(call)), self.anatomy.first[path].get_parameter("weight")
        return ids.new_zeros(*ids.shape, weight.shape[1], dtype=weight.dtype)

    def encoder(self, name: str, real: Function, call: Call) -> Any:
        result = real(*call.args, **call.kwargs)
        return self.anatomy.encoders[name].items.trim(result) if self.trimmed else result

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        hidden = next(tensors_in(call))
        if self.watched:
            self.seen.append(hidden[hidden.ne(0).any(dim=-1)])
            if len(self.seen) == self.watched:
                raise Stop
        return hidden


class _Targets(TorchFunctionMode):
    """Counts the targets of each cross-entropy, in place of computing it."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[int] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.cross_entropy or kwargs["reduction"] == "none":
            return func(*args, **kwargs)
        self.counts.append(int((args[1] != kwargs["ignore_index"]).sum()))
        return args[0].new_zeros(())


class FirstBatch:
    def __init__(self, tools: Tools) -> None:
        self._stand_ins, self._seeder, self._anatomy = tools.stand_ins, tools.seeder, tools.stand_ins.anatomy
        self._name = next((name for name, encoder in self._anatomy.encoders.items() if encoder.items.guessed), None)
        self._spread = 0  # the most microbatches with items in a checked batch; two show all there is to see
        self._counted: set[bool] = set()  # whether a checked microbatch had labels on its padding

    def check(self, window: Sequence[Loaded], step: Step) -> None:
        """Check each kind of batch the first time that it comes. A text-only batch shows nothing about images."""
        if self._name is None:
            return
        items = self._anatomy.encoders[self._name].items
        starts = [index for index, loaded in enumerate(window) if loaded.batch is not None]
        for microbatches in (window[start:stop] for start, stop in pairwise([*starts, len(window)])):
            spread = min(2, sum(items.expected(fields_of(loaded.data)) for loaded in microbatches))
            if spread > self._spread:
                with quietly(self._anatomy), step.precision():
                    self._check_features(self._name, microbatches, step)
                self._spread = spread
        for loaded in window:
            if (kind := _labels_padding(loaded.data)) is not None and kind not in self._counted and loaded.weight:
                with quietly(self._anatomy), step.precision():
                    self._check_weight(loaded, step)
                self._counted.add(kind)

    def _run(self, handler: _Hollow, data: Any, arguments: tuple[Any, ...], step: Step, seed: int = 0) -> list[Tensor]:
        self._seeder.seed_all(seed)
        with suppress(Stop), self._stand_ins.handled_by(handler), self._stand_ins.without_collectives():
            step.loss(pack(data).map(Tensor.clone).unpack(), arguments, None)
        return handler.seen

    def _check_features(self, name: str, microbatches: Sequence[Loaded], step: Step) -> None:
        """The microbatches, with only the results that travel, must give the LLM what the untouched batch gives it."""
        anatomy, batch, arguments = self._anatomy, microbatches[0].batch, microbatches[0].arguments
        watched = min(anatomy.encoders[name].feeds + 1, len(anatomy.layers[LLM]))
        whole = self._run(_Hollow(anatomy, False, watched), batch, arguments, step)
        try:
            parts = [self._run(_Hollow(anatomy, True, watched), mb.data, arguments, step) for mb in microbatches]
            joined = [torch.cat(column) for column in zip(*parts, strict=True)]
        except (RuntimeError, ValueError, TypeError, LookupError, AttributeError) as error:
            raise wrong_guess(anatomy, name, f"the batch runs, but its microbatches raise {error!r}") from error
        if agree(joined, whole, anatomy):
            return
        # A step that augments its images at random gives other values each time, so only its shapes can be compared.
        again = self._run(_Hollow(anatomy, False, watched), batch, arguments, step, seed=1)
        if agree(again, whole, anatomy) or (same_shapes(again, whole) and not same_shapes(joined, whole)):
            raise wrong_guess(anatomy, name, "its microbatches give the LLM other features than the whole batch does")

    def _check_weight(self, loaded: Loaded, step: Step) -> None:
        """A weight that counts the labels must count the ones that the loss averages."""
        if loaded.weight != weigh(loaded.data, loaded.samples, "tokens", self._anatomy.shifts_labels):
            return
        ends = ((module, "forward", partial(_blank, module)) for module in self._anatomy.last.values())
        # A loss that needs real layers or weights, as a fused one does, cannot be counted here. It shows no targets.
        with suppress(Exception), patched(ends), _Targets() as targets:
            self._run(_Hollow(self._anatomy, True, 0), loaded.data, loaded.arguments, step)
        if targets.counts and loaded.weight not in (*targets.counts, sum(targets.counts)):
            raise OptimusError(
                "The model is not of a listed family, and failed the check on its first batch: its loss averages "
                f"{targets.counts[0]} tokens of a microbatch whose labels supervise {loaded.weight:.0f}. Set the "
                "labels that it skips, such as those of padding, to -100, or pass a loss_weight= that counts as it "
                "does."
            )


def _blank(module: nn.Module, hidden: Tensor) -> Tensor:
    """In place of the final norm or the head, which another stage may own."""
    width = getattr(module, "out_features", hidden.shape[-1])
    return hidden.new_zeros(()).expand(*hidden.shape[:-1], width)


def _labels_padding(microbatch: Any) -> bool | None:
    """Whether any padding is supervised, which some losses skip and others do not. None without labels."""
    labels, mask = (fields_of(microbatch).get(key) for key in ("labels", "attention_mask"))
    if not isinstance(labels, Tensor):
        return None
    return isinstance(mask, Tensor) and mask.shape == labels.shape and bool(((labels >= 0) & (mask == 0)).any())
