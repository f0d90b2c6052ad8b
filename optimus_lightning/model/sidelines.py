"""Small results of a layer beside its hidden state, such as a mixture of experts' router logits.

A loss may collect them across layers. So they travel with the activation, gradients and all, and later stages put
them back where the model looks for them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from optimus_lightning.model.items import Call
from optimus_lightning.model.patching import patched
from optimus_lightning.model.placeholders import tensors_in
from optimus_lightning.plan.errors import OptimusError

ROUTER_LOSS = (
    "output_router_logits=True asks for a loss that is collected across layers, but this model does not say which "
    "modules are its routers. Turn it off, or use Plan(pp=1)."
)


class Sideline(NamedTuple):
    """An attribute that a layer's submodule set, or with no ``attribute``, the output that its hooks saw."""

    path: str
    attribute: str | None
    value: Any


class Sidelines:
    def __init__(self, models: list[Any]) -> None:
        """``models`` enclose the layers. Hugging Face models list the routers that their hooks record."""
        recorders = [(getattr(type(m), "_can_record_outputs", None) or {}).get("router_logits", []) for m in models]
        flat = (one for entry in recorders for one in (entry if isinstance(entry, list) else [entry]))
        # For each class of router, where its output has the logits.
        self._recorders = {getattr(one, "target_class", one): getattr(one, "index", 1) for one in flat}
        self._routers: dict[nn.Module, list[tuple[str, nn.Module, int]]] = {}
        self._attributes: dict[nn.Module, list[tuple[str, nn.Module, str]]] = {}

    @contextmanager
    def recording(self, layer: nn.Module, call: Call, limit: int) -> Iterator[list[Sideline]]:
        """Collect what a real call of ``layer`` leaves behind. Attributes of ``limit`` elements or more are left."""
        if call.kwargs.get("output_router_logits") and not self._recorders:
            raise OptimusError(ROUTER_LOSS)
        if call.kwargs.get("output_attentions"):
            raise OptimusError("output_attentions=True would show the last stage's layers only. Use Plan(pp=1) for it.")
        found: list[Sideline] = []
        shared = [(part, len(part)) for part in (*call.args, *call.kwargs.values()) if isinstance(part, list | dict)]
        before = None if layer in self._attributes else {id(value): value for *_, value in _float_attributes(layer)}
        routers = [router for router in self._find_routers(layer) if router[1]._forward_hooks]
        with patched((module, "forward", _tap(module, path, index, found)) for path, module, index in routers):
            yield found
        if any(len(part) > size and any(t.is_floating_point() for t in tensors_in(part)) for part, size in shared):
            raise OptimusError(
                "A layer adds tensors to a list or dictionary that it is passed, which would bypass the pipeline's "
                "stages. Return them beside the hidden state instead, or use Plan(pp=1)."
            )
        if before is not None:
            changed = [entry for entry in _float_attributes(layer) if id(entry[3]) not in before]
            self._attributes[layer] = [entry[:3] for entry in changed if entry[3].numel() < limit]
        found += [Sideline(path, name, getattr(module, name)) for path, module, name in self._attributes[layer]]

    def restore(self, layer: nn.Module, sidelines: list[Sideline]) -> None:
        for path, attribute, value in sidelines:
            module = layer.get_submodule(path)
            if attribute is not None:
                vars(module)[attribute] = value
            else:
                with patched([(module, "forward", lambda value=value: value)]):
                    module()  # only its hooks run

    def _find_routers(self, layer: nn.Module) -> list[tuple[str, nn.Module, int]]:
        if layer not in self._routers:
            self._routers[layer] = [
                (path, module, index)
                for path, module in layer.named_modules()
                for kind, index in self._recorders.items()
                if path and isinstance(kind, type) and issubclass(type(module), kind)
            ]
        return self._routers[layer]


def _tap(module: nn.Module, path: str, index: int, found: list[Sideline]) -> Callable[..., Any]:
    real = module.forward

    def tapped(*args: Any, **kwargs: Any) -> Any:
        output = real(*args, **kwargs)
        kept = (*[None] * index, output[index]) if isinstance(output, tuple) else output
        found.append(Sideline(path, None, kept))
        return output

    return tapped


def _float_attributes(layer: nn.Module) -> list[tuple[str, nn.Module, str, Tensor]]:
    return [
        (path, module, name, value)
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_floating_point()
    ]
