"""For ``dry_run.py``: tensors that have a size and no values, and links that count bytes and carry none.

Shapes come from torch's meta kernels. The meta device itself will not do, as the strategy keeps other stages' weights
there and the model reads its token ids. So a large tensor gets host memory that nothing ever touches, which costs none.
"""

import pickle
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from optimus_lightning.distributed import collectives, groups
from optimus_lightning.distributed.transport import Transport
from optimus_lightning.model.trees import Packed

_FLOATS, _INTEGERS = 1 << 10, 1 << 17  # the most values of a tensor that is computed
_COUNTED = 1 << 12  # the least bytes of a tensor that counts towards the peak


class _Layout:
    def __init__(self, meta: Tensor) -> None:
        self.shape, self.stride, self.dtype, self.large = meta.shape, meta.stride(), meta.dtype, _is_large(meta)

    def allocate(self) -> Tensor:
        tensor = torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device="cpu")
        return tensor if self.large else tensor.zero_()


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > (_FLOATS if tensor.dtype.is_floating_point else _INTEGERS)


def _signature(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    return tuple(_signature(part, tensors) for part in value) if isinstance(value, list | tuple) else value


class Hollow(TorchDispatchMode):
    """Skips every kernel that reads or writes a large tensor. ``peak`` is the most bytes that were alive."""

    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = 0
        self._layouts: dict[Any, Any] = {}
        self._storages: dict[int, weakref.ref] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors, name = kwargs or {}, [], func.__name__
        if func.is_view or func.namespace != "aten" or name.startswith(("_unsafe_view", "set_", "_local_scalar")):
            return func(*args, **kwargs)
        key = func, _signature(args, tensors), _signature(list(kwargs.items()), tensors)
        on_meta = any(tensor.is_meta for tensor in tensors) or str(kwargs.get("device")) == "meta"
        if on_meta or (tensors and not name.startswith("new_") and not any(map(_is_large, tensors))):
            result = func(*args, **kwargs)
        elif name.startswith("equal"):
            return True
        elif func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        else:
            result = self._without_values(key, func, args, kwargs, tensors)
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, Tensor) and not tensor.is_meta:
                self._count(tensor.untyped_storage())
        return result

    def _without_values(self, key: Any, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if key not in self._layouts:
            options = kwargs | ({"device": "meta"} if "device" in kwargs else {})
            metas, options = tree_map_only(Tensor, _meta, (args, options))
            layouts = tree_map_only(Tensor, _Layout, func(*metas, **options))
            small = not any(map(_is_large, tensors)) and not any(getattr(x, "large", 0) for x in tree_leaves(layouts))
            self._layouts[key] = None if small else layouts
        if (layouts := self._layouts[key]) is None:
            return func(*args, **kwargs)
        return layouts.allocate() if isinstance(layouts, _Layout) else tree_map_only(_Layout, _Layout.allocate, layouts)

    def _count(self, storage: torch.UntypedStorage) -> None:
        size, key = storage.nbytes(), id(storage)
        if size < _COUNTED or key in self._storages:
            return

        def free(_: object) -> None:
            self.live -= size
            del self._storages[key]

        self._storages[key] = weakref.ref(storage, free)
        self.live += size
        self.peak = max(self.peak, self.live)


def _meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


class Links:
    """Stands for NCCL. ``sent`` counts this rank's bytes, those between hosts included, with collectives as rings."""

    def __init__(self) -> None:
        self.sent = 0.0

    def wait(self) -> None:
        """It is its own finished work."""

    def send(self, tensors: list[Tensor], *_: object) -> "Links":
        self.sent += tensors[0].nbytes
        return self

    def recv(self, *_: object) -> "Links":
        return self

    def _ring(self, whole: Tensor, group: Any, laps: int = 1) -> "Links":
        self.sent += laps * whole.nbytes * (1 - 1 / dist.get_world_size(group))
        return self

    @contextmanager
    def installed(self) -> Iterator[None]:
        build, send, take = Transport.__init__, Transport.send, Transport.take
        broadcast, between_hosts = dist.broadcast, groups._COLLECTIVES["send"]

        def connect(transport: Transport, *args: Any) -> None:
            build(transport, *args)
            transport._group = self

        def send_integers_too(transport: Transport, key: Any, target: int, packed: Packed | None) -> None:
            if packed is not None:
                small = ((i, t) for i, t in enumerate(packed.tensors) if not (t.is_floating_point() or _is_large(t)))
                packed = Packed(pickle.dumps((packed.structure, {i: t.numpy() for i, t in small})), packed.tensors)
            send(transport, key, target, packed)

        def take_integers_too(transport: Transport, key: Any) -> Packed | None:
            if (packed := take(transport, key)) is None:
                return None
            structure, small = pickle.loads(packed.structure)
            return Packed(structure, [torch.from_numpy(small[i]) if i in small else t for i, t in enumerate(packed[1])])

        def count_broadcast(tensor: Tensor, src: int, group: Any = None) -> Any:
            self._ring(tensor, group)
            return None if _is_large(tensor) else broadcast(tensor, src, group)

        def count_send(group: Any, tensors: list[Tensor], *args: Any) -> Any:
            self.send(tensors)
            return between_hosts(group, tensors, *args)

        replacements = {
            "is_gloo": lambda group: False,
            "_all_gather": lambda whole, own, group, async_op: self._ring(whole, group),
            "_reduce_scatter": lambda own, whole, group, async_op: self._ring(whole, group),
            "all_reduce": lambda whole, group, async_op: self._ring(whole, group, laps=2),
        }
        with ExitStack() as stack:
            for patch in (
                mock.patch.multiple(collectives, **replacements),
                mock.patch.multiple(Transport, __init__=connect, send=send_integers_too, take=take_integers_too),
                mock.patch.object(groups, "_interface", lambda world: None),
                mock.patch.object(dist, "broadcast", count_broadcast),
                mock.patch.object(dist.ProcessGroup, "send", count_send),
                mock.patch.dict(groups._COLLECTIVES, send=count_send),
            ):
                stack.enter_context(patch)
            yield
