"""Tensors that stand for values which live on another rank, and that give themselves away when used."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimus_lightning.model.packing import Packed, pack
from optimus_lightning.plan.errors import OptimusError


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tuple(tensor.shape), tensor.dtype)


class Sketch(NamedTuple):
    """A value without its floating-point data. Integer tensors, such as lengths and masks, stay whole."""

    structure: bytes
    parts: list[Spec | Tensor]

    @classmethod
    def of(cls, value: Any, limit: int = 0) -> "Sketch":
        """Floating-point tensors of fewer than ``limit`` elements stay whole too, as they are now."""
        structure, tensors = pack(value)
        dropped = [t.is_meta or (t.is_floating_point() and t.numel() >= limit) for t in tensors]
        return cls(structure, [Spec.of(t) if drop else t.clone() for t, drop in zip(tensors, dropped, strict=True)])


class Placeholders:
    """Makes one replay's NaN placeholders, all from one leaf. If the leaf gets a gradient, one of them was used."""

    def __init__(self, device: torch.device) -> None:
        self.leaf = torch.full((), torch.nan, dtype=torch.float32, device=device, requires_grad=True)

    def tensor(self, spec: Spec) -> Tensor:
        if not spec.dtype.is_floating_point:
            return torch.zeros(spec.shape, dtype=spec.dtype, device=self.leaf.device)
        return self.leaf.to(spec.dtype).expand(spec.shape).clone()

    def value(self, sketch: Sketch) -> Any:
        parts = [self.tensor(part) if isinstance(part, Spec) else part.clone() for part in sketch.parts]
        return Packed(sketch.structure, parts).unpack()

    def were_used(self) -> bool:
        # Re-entrant checkpointing turns missing gradients into zeros, so a gradient alone proves nothing.
        return self.leaf.grad is not None and bool(self.leaf.grad != 0)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among a torch function's arguments."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def function_name(function: Callable[..., Any]) -> str:
    """The name of a torch function, or of the property that it reads."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name  # type: ignore[attr-defined]


class Withheld(Tensor):
    """Pixels that went only to the rank that encodes them. Whatever is computed from them is withheld too."""

    _READS = frozenset(
        {"__bool__", "__int__", "__float__", "__index__", "__array__", "item", "tolist", "numpy", "equal", "allclose"}
        | {"nonzero", "argwhere", "unique", "masked_select"}
    )

    @classmethod
    def like(cls, spec: Spec, device: torch.device) -> Tensor:
        filler = torch.nan if spec.dtype.is_floating_point else 0
        return torch.full((), filler, dtype=spec.dtype, device=device).expand(spec.shape).as_subclass(cls)

    @classmethod
    def refusal(cls) -> OptimusError:
        return OptimusError(
            "The step uses an encoder's inputs outside that encoder, but they travel only to the rank that encodes "
            "them. Move that code into the module or method named by Encoder(module=), or take the key out of "
            "Encoder(inputs=) and give Layout(split=)."
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = function_name(func), kwargs or {}
        on_withheld = bool(args) and isinstance(args[0], cls)
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        indexed = name == "__getitem__" and any(isinstance(index, cls) for index in tensors_in(args[1:]))
        if name in cls._READS or indexed or (in_place and not on_withheld):
            raise cls.refusal()
        if in_place:
            return args[0]
        if name.startswith("new_") or name.endswith("_like") or (name in ("to", "type_as") and not on_withheld):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        return super().__torch_function__(func, types, args, kwargs)
