"""The host's memory, and weights that are kept there because the device cannot hold them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from optimus_lightning import internals
from optimus_lightning.model.trees import is_in_place, tensors_in
from optimus_lightning.model.watched import MOVES, Intercepted, operation

HOST = torch.device("cpu")
_SHARE = 0.5  # of what is free, as a saver makes copies and a loader's workers grow
_CGROUPS = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))  # versions 2 and 1


def spare_bytes(device: torch.device) -> float:
    """What this process may still take of a device's memory, or of the host's."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return 0.9 * (torch.cuda.mem_get_info(device)[0] + cached)
    return _SHARE * min(psutil.virtual_memory().available, *_cgroup_allowances(), float("inf"))


def _cgroup_allowances() -> list[int]:
    """A container or a SLURM job is killed at its own limit, however much the machine has."""
    found = []
    with suppress(OSError):
        paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
        for controller, limit, used in _CGROUPS:
            own = Path(paths.get(controller, "/")).relative_to("/")
            for folder in (Path("/sys/fs/cgroup", controller, level) for level in (own, *own.parents)):
                with suppress(OSError, ValueError, KeyError):  # no such level, or no limit on it
                    counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    found.append(int((folder / limit).read_text()) - int(counts[used]))
    return found


class OnHost(Intercepted):
    """It visits the device for each operation that needs it there, and ``cpu()`` copies it, as for any GPU tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operation(func), kwargs or {}
        with internals.without_subclasses():
            tensors = list(tensors_in((args, kwargs)))
            if name not in MOVES and (device := next((t.device for t in tensors if not t.is_cpu), None)):
                edited = is_in_place(name) and isinstance(tensors[0], cls)
                kind, target = (Tensor, HOST) if edited else (cls, device)
                args, kwargs = internals.tree_map_only(kind, lambda tensor: tensor.to(target), (args, kwargs))
            result = func(*args, **kwargs)
            if name in MOVES and result is args[0]:
                return result.clone()
        if name in ("detach", "data") and result is not None:
            result.__class__ = cls
        return result
