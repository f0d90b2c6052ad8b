"""Point-to-point messages of any structure and shape, between the ranks of one balance group.

A message is a header and a payload. The header describes the tensors and goes from host to host, so shapes may
change with every message and nobody waits for a device to learn them. Payloads are matched by order alone.
On gloo a small payload rides in its header, which spares a round trip. So do the tensors that lie on the host of a
device, as reading them out of a payload would wait for that device.
"""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimus_lightning.distributed import collectives, wire
from optimus_lightning.distributed.consensus import combine
from optimus_lightning.distributed.groups import Groups
from optimus_lightning.model.trees import Packed

_HEADER, _OVERFLOW, _PAYLOAD = range(3)  # tags, which only gloo needs: there, one group carries all three
_ONE_HOP = 4  # ranks up to which each sends to all others. More use a tree, whose messages grow linearly
_INLINE = wire.FRAME // 2
_HOST = torch.device("cpu")


@dataclass
class _Incoming:
    source: int
    frame: Tensor
    work: Any
    opened: bool = False
    structure: bytes | None = None
    described: list[wire.TensorMeta] = field(default_factory=list)
    payload: Tensor | None = None
    hosted: dict[int, tuple[wire.TensorMeta, bytearray]] = field(default_factory=dict)  # by place among the tensors


class Transport:
    """``None`` in place of a message tells its receiver that the step has failed."""

    def __init__(self, groups: Groups, device: torch.device) -> None:
        self._host, self._group, self._device = groups.host_balance_group, groups.balance_group, device
        self._global_ranks = groups.balance_ranks
        self._rank, self._size = groups.balance_rank, len(groups.balance_ranks)
        # gloo sends host memory only, so device tensors are staged. NCCL needs the receive posted in program order.
        self._direct = not collectives.is_gloo(self._group)
        self._stream = torch.cuda.Stream(device) if self._direct and device.type == "cuda" else None
        self._sent: dict[Hashable, list[tuple[Tensor, Any]]] = {}
        self._incoming: dict[Hashable, _Incoming] = {}
        self._unopened: list[deque[_Incoming]] = [deque() for _ in range(self._size)]

    def send(self, key: Hashable, target: int, packed: Packed | None) -> None:
        structure, tensors = packed or (None, [])
        on_host = enumerate(tensors if self._device != _HOST else ())
        hosted = {place: (wire.TensorMeta.of(t), _to_bytes([t])) for place, t in on_host if t.is_cpu}
        tensors = [tensor for place, tensor in enumerate(tensors) if place not in hosted]
        described = [wire.TensorMeta.of(tensor) for tensor in tensors]
        size = wire.flat_size(described)
        inline = _to_bytes(tensors) if 0 < size <= _INLINE and not self._direct else None
        sent = self._sent[key] = self._send_frames(wire.to_frames((structure, described, inline, hosted)), target)
        if size and inline is None:
            payload = wire.flatten(tensors, self._device if self._direct else _HOST)
            sent.append((payload, self._group.send([payload], target, _PAYLOAD)))

    def release(self, key: Hashable) -> None:
        for _, work in self._sent.pop(key):
            work.wait()

    def receive(self, key: Hashable, source: int) -> None:
        incoming = self._incoming[key] = self._await_frame(source)
        self._unopened[source].append(incoming)
        if self._direct:
            self._open_through(incoming)

    def take(self, key: Hashable) -> Packed | None:
        """Wait for a message. On NCCL the stream waits and the host goes on."""
        incoming = self._incoming.pop(key)
        self._open_through(incoming)
        if (payload := incoming.payload) is None:
            payload = torch.empty(0, dtype=torch.uint8, device=self._device)
        elif incoming.work is not None:
            incoming.work.wait()
            if self._stream is not None:
                payload.record_stream(torch.cuda.current_stream(self._device))
        if incoming.structure is None:
            return None
        tensors = wire.unflatten(payload, incoming.described, self._device)
        for place, (described, data) in incoming.hosted.items():
            tensors[place:place] = wire.unflatten(_from_bytes(data), [described], _HOST)
        return Packed(incoming.structure, tensors)

    def exchange(self, value: Any, occasion: str, sift: Callable[[Iterable[Any]], list[Any]] = list) -> list[Any]:
        """Every rank's ``value``, or those that ``sift`` keeps on the way. No message may be in flight."""
        if self._size > _ONE_HOP:
            awaiting = partial(self.awaiting, what=lambda: occasion)
            return combine([value], lambda lists: sift(chain.from_iterable(lists)), self._host, awaiting)
        return self._all_to_all(value, occasion)

    @contextmanager
    def awaiting(self, rank: int, what: Callable[[], str]) -> Iterator[None]:
        """Say in a timeout or a lost connection whom this rank waited for, and why."""
        try:
            yield
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:
            me, peer = self._global_ranks[self._rank], self._global_ranks[rank]
            ending = "timeout= passed" if "imed out" in str(error) else "the connection ended"
            raise RuntimeError(f"Rank {me} waited for rank {peer} to {what()} when {ending}. ({error})") from None

    def _all_to_all(self, own: Any, occasion: str) -> list[Any]:
        values, pending, frames = [own] * self._size, [], wire.to_frames(own)
        for peer in (rank for rank in range(self._size) if rank != self._rank):
            with self.awaiting(peer, lambda: occasion):
                pending.append((peer, self._await_frame(peer), self._send_frames(frames, peer)))
        for peer, incoming, _ in pending:
            with self.awaiting(peer, lambda: occasion):
                values[peer] = self._read_frames(incoming)
        for peer, _, sent in pending:
            with self.awaiting(peer, lambda: occasion):
                for _, work in sent:
                    work.wait()
        return values

    def _send_frames(self, frames: list[Tensor], target: int) -> list[tuple[Tensor, Any]]:
        tagged = zip(frames, (_HEADER, _OVERFLOW), strict=False)
        return [(frame, self._host.send([frame], target, tag)) for frame, tag in tagged]

    def _await_frame(self, source: int) -> _Incoming:
        frame = torch.empty(wire.FRAME, dtype=torch.uint8, device=_HOST)
        return _Incoming(source, frame, self._host.recv([frame], source, _HEADER))

    def _read_frames(self, incoming: _Incoming) -> Any:
        incoming.work.wait()
        frames = [incoming.frame]
        if size := wire.overflow(incoming.frame):
            frames.append(torch.empty(size, dtype=torch.uint8, device=_HOST))
            self._host.recv(frames[1:], incoming.source, _OVERFLOW).wait()
        return wire.from_frames(frames)

    def _open_through(self, wanted: _Incoming) -> None:
        """Read headers and post payloads in the sender's order. The earlier ones were sent first, so none blocks."""
        while not wanted.opened:
            incoming = self._unopened[wanted.source].popleft()
            incoming.structure, incoming.described, inline, incoming.hosted = self._read_frames(incoming)
            incoming.opened, incoming.work = True, None
            if inline is not None:
                incoming.payload = _from_bytes(inline)
            elif size := wire.flat_size(incoming.described):
                # NCCL starts a transfer once the posting stream is idle, so it is posted from one that does nothing.
                with nullcontext() if self._stream is None else torch.cuda.stream(self._stream):
                    staged = self._device.type == "cuda" and not self._direct
                    device = self._device if self._direct else _HOST
                    incoming.payload = torch.empty(size, dtype=torch.uint8, device=device, pin_memory=staged)
                    incoming.work = self._group.recv([incoming.payload], incoming.source, _PAYLOAD)


def _to_bytes(tensors: Sequence[Tensor]) -> bytearray:
    return bytearray(wire.flatten(tensors, _HOST).numpy())


def _from_bytes(data: bytearray) -> Tensor:
    return torch.from_numpy(np.frombuffer(data, np.uint8)).clone()
