"""The end of a step that has generators, in two replays.

The LLM's last layers run on until the step calls its generators, and hand over their arguments. A chunk without layers
then takes up from the last layer's result, with the generators' real losses. So the step may do anything with those.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.items import Call
from optimus_lightning.model.packing import pack
from optimus_lightning.model.placeholders import Spec
from optimus_lightning.model.replay import Handover, LLMReplay, called_twice
from optimus_lightning.model.seeding import mix
from optimus_lightning.model.standins import Function, Stop
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.plan.placement import LLM


class Caught(NamedTuple):
    """A generator's call, and the dtype of the autocast that the step made it under."""

    call: Call
    autocast: torch.dtype | None


def checked_loss(name: str, result: Any) -> Tensor:
    if not isinstance(result, Tensor) or result.ndim:
        found = f"shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise OptimusError(
            f"The generator {name!r} must return its loss as a tensor without dimensions, not {found}. Name a module "
            "or method that computes the loss in Layout(generators=)."
        )
    return result


class _Ending(LLMReplay):
    def generator(self, name: str, real: Function, call: Call) -> Any:
        if self._reached < self.chunk.stop - 1:
            super().generator(name, real, call)
        if self._calls[name]:
            raise called_twice(f"the generator {name!r}")
        self._calls[name] += 1
        self.seeder.seed_torch(mix(self.seed, self._calls.total(), 4))


class Opening(_Ending):
    """Its result is a list: the handover, and each generator's call, or None if the step did not call it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.last = False
        self._caught: dict[str, Caught | None] = dict.fromkeys(self.stand_ins.anatomy.following)
        self._result: Any = None

    def forward(self, function: Callable[[], Any], on_entry: Callable[[], None]) -> list[Any]:
        def to_the_end() -> None:
            with suppress(Stop):
                function()
            self.live = self._result is not None
            raise Stop

        handover = super().forward(to_the_end, on_entry)
        results = [Handover(None, self._result, handover.notes), *self._caught.values()]
        self._caught, self._result = {}, None
        return results

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        result = super().layer(module, index, real, call)
        if module == LLM and index == self.chunk.stop - 1 and not self._recomputing:
            # What the step logs from here on, it logs again with real losses.
            self._result, self.live, self.leads = pack(result).map(Tensor.clone).unpack(), False, False
        return result

    def generator(self, name: str, real: Function, call: Call) -> Any:
        super().generator(name, real, call)
        kind = self.stand_ins.device.type
        self._caught[name] = Caught(call, torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None)
        if all(call is not None for call in self._caught.values()):
            raise Stop
        return self.placeholders.tensor(Spec((), self.placeholders.leaf.dtype))


class Closing(_Ending):
    def __init__(self, losses: Sequence[Tensor | None], *args: Any) -> None:
        super().__init__(*args)
        self._result, self.carried = self.carried, {}
        self._losses = dict(zip(self.stand_ins.anatomy.following, losses, strict=True))

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        skipped = super().layer(module, index, real, call)
        if module != LLM or index < self.chunk.stop - 1:
            return skipped
        result = pack(self._result).map(Tensor.clone)
        self._enter(index, result.tensors[0])
        return result.unpack()

    def generator(self, name: str, real: Function, call: Call) -> Any:
        super().generator(name, real, call)
        if (loss := self._losses[name]) is None:
            raise OptimusError(f"Whether the step calls the generator {name!r} must not depend on another one's loss.")
        return loss.clone()
