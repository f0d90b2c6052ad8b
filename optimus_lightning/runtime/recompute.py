"""Runs layers so that they keep no activations on the device, and measures what a forward keeps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from optimus_lightning import internals
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.seeding import Borrowed, Seeder
from optimus_lightning.model.state import is_cache
from optimus_lightning.model.trees import Function, tensors_in
from optimus_lightning.runtime.casts import is_weight

# A Hugging Face layer fills a cache even in training. That keeps activations, and a second run would add to it.
_CACHES = ("cache", "past_key_values", "past_key_value", "layer_past")


class Recompute:
    """Recomputes or offloads the ``chosen`` ones of a module's ``layers``, in one forward.

    Attributes:
        kept: After ``measuring``, the bytes that autograd would save if every layer kept its own, other than weights.
        spared: Those that each chosen layer did not keep.
    """

    def __init__(self, layers: Sequence[nn.Module], chosen: range, offloaded: bool, seeder: Seeder) -> None:
        self._layers, self._chosen, self._offloaded, self._seeder = layers, chosen, offloaded, seeder
        self.kept = 0
        self.spared: list[int] = []
        self._seen: set[int] | None = None

    @contextmanager
    def measuring(self) -> Iterator[None]:
        self._seen = set()
        with saved_tensors_hooks(self._keep, lambda tensor: tensor):
            yield
        self._seen = None

    def __call__(self, index: int, real: Function) -> Function:
        """A layer that the model checkpoints itself is left alone, as is one that would update statistics twice."""
        hooks = internals.saved_tensors_hooks(True)
        if index not in self._chosen or not torch.is_grad_enabled() or (hooks and hooks[0] != self._keep):
            return real
        if any(getattr(m, "track_running_stats", False) and m.training for m in self._layers[index].modules()):
            return real
        return partial(self._run, index, real)

    def _run(self, index: int, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        if caches := [key for key in _CACHES if kwargs.get(key) is not None]:
            if not all(is_cache(kwargs[key]) and not kwargs[key].get_seq_length(index) for key in caches):
                return real(*args, **kwargs)  # it holds something that the layer reads, such as a learned prefix
            kwargs |= dict.fromkeys(caches) | ({"use_cache": False} if "use_cache" in kwargs else {})
        real = real if self._seen is None else partial(self._measure, real)
        if self._offloaded:
            with saved_tensors_hooks(_to_host, lambda saved: saved[0].to(saved[1], non_blocking=True)):
                return real(*args, **kwargs)
        tensors, layer = list(tensors_in((args, kwargs))), self._layers[index]
        before = [(tensor, internals.version(tensor)) for tensor in (*tensors, *layer.buffers())]
        contexts = nullcontext(), Borrowed(self._seeder)  # the second run draws as the first has
        # The tensors only show their devices and versions. Those that checkpoint() gives back may lose their class.
        options: dict[str, Any] = {"use_reentrant": False, "context_fn": lambda: contexts}
        result = checkpoint(lambda *_: real(*args, **kwargs), *tensors, **options)
        after = [(id(tensor), internals.version(tensor)) for tensor in (*tensors, *layer.buffers())]
        if after != [(id(tensor), version) for tensor, version in before]:
            cause = f"A {type(layer).__name__} changes its arguments or its buffers, so it cannot be recomputed."
            raise OptimusError(f"{cause} Make it leave them as they are, or leave memory_limit= out.")
        return result

    def _measure(self, real: Function, /, *args: Any, **kwargs: Any) -> Any:
        """See what the layer saves, on its way to the hooks that drop it."""
        if self._seen is None:  # this is the second run
            return real(*args, **kwargs)
        for tensor in tensors_in((args, kwargs)):
            self._keep(tensor)
        drop, fetch = internals.saved_tensors_hooks(True)
        saved: list[Tensor] = []

        def note(tensor: Tensor) -> Any:
            saved.append(tensor)
            return drop(tensor)

        with saved_tensors_hooks(note, fetch):
            result = real(*args, **kwargs)
        self.spared.append(sum(size for at, size in dict(map(_storage, saved)).items() if at not in self._seen))
        self.kept += self.spared[-1]
        saved.clear()
        return result

    def _keep(self, tensor: Tensor) -> Tensor:
        address, size = _storage(tensor)
        if self._seen is not None and address not in self._seen:
            self._seen.add(address)
            self.kept += size
        return tensor.detach()


def _to_host(tensor: Tensor) -> tuple[Tensor, torch.device]:
    if not _storage(tensor)[1]:
        return tensor.detach(), tensor.device
    host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
    return host.copy_(tensor.detach(), non_blocking=True), tensor.device


def _storage(tensor: Tensor) -> tuple[int, int]:
    """The address and size of an activation's memory. A weight has none."""
    with internals.without_subclasses():
        if tensor.layout != torch.strided or is_weight(tensor) or is_weight(internals.view_base(tensor)):
            return 0, 0
        return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes()
