"""An encoder's call without its pixels. The later chunks of a cut encoder replay the call, but have no use for them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from optimus_lightning.model.guesses import quietly
from optimus_lightning.model.items import Call
from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.model.placeholders import Placeholders, Spec, Withheld, tensors_in
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.standins import Function, Handler, StandIns


class Outline(NamedTuple):
    """``filler`` broadcasts to the pixels' shape. Without one, they become a tensor that raises if it is read."""

    structure: bytes
    others: list[Tensor]
    place: int
    spec: Spec
    filler: Tensor | None

    def call(self, device: torch.device) -> Call:
        """A copy of its own, as an encoder may edit its arguments in place."""
        filler, tensors = self.filler, [tensor.clone() for tensor in self.others]
        blank = Withheld.like(self.spec, device) if filler is None else filler.expand(self.spec.shape).clone()
        tensors.insert(self.place, blank)
        return Packed(self.structure, tensors).unpack()


class _Skipping(Handler):
    def __init__(self, stand_ins: StandIns, probe: Probe) -> None:
        self.stand_ins, self.probe = stand_ins, probe

    def layer(self, module: str, index: int, real: Function, call: Call) -> Any:
        hidden, *others = tensors_in(call)
        if any(isinstance(tensor, Withheld) for tensor in others):
            raise Withheld.refusal()
        placeholders = Placeholders(self.stand_ins.device)
        plain = pack(call).map(lambda t: placeholders.tensor(Spec.of(t)) if t is hidden else t).unpack()
        return placeholders.value(self.probe.sketch(f"{module}.{index}", real, *plain))


class Outliner:
    def __init__(self, stand_ins: StandIns, probe: Probe) -> None:
        self._stand_ins, self._probe = stand_ins, probe
        self._needless: dict[str, bool] = {}

    def outline(self, name: str, call: Call) -> Outline | Call:
        """The call itself, if the encoder reads its pixels anywhere but ahead of its first layer."""
        structure, tensors = pack(call)
        candidates = [t for t in tensors if t.is_floating_point() or (t.dtype == torch.uint8 and t.ndim > 2)]
        if not candidates:
            return call
        pixels = max(candidates, key=Tensor.numel)
        index = next(index for index, tensor in enumerate(tensors) if tensor is pixels)
        filler = self._stand_ins.anatomy.encoders[name].items.filler(pixels.detach())
        outline = Outline(structure, [*tensors[:index], *tensors[index + 1 :]], index, Spec.of(pixels), filler)
        if filler is None and name not in self._needless:
            self._needless[name] = self._runs_without(name, outline)
        return outline if filler is not None or self._needless[name] else call

    def _runs_without(self, name: str, outline: Outline) -> bool:
        stand_ins = self._stand_ins
        encoder, (args, kwargs) = stand_ins.anatomy.encoders[name], outline.call(stand_ins.device)
        skipping = stand_ins.handled_by(_Skipping(stand_ins, self._probe))
        try:
            with _disable_current_modes(), quietly(stand_ins.anatomy), skipping:
                result = encoder.items.trim(encoder.function()(*args, **kwargs))
        except Exception:  # whatever is wrong with the real call, the real call will say
            return False
        return not any(isinstance(tensor, Withheld) for tensor in pack(result).tensors)
