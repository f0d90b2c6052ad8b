"""For each kind of forward, the replay that runs it and the call of the user's code that it handles."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimus_lightning.model.generating import Closing, Opening, checked_loss
from optimus_lightning.model.items import Call
from optimus_lightning.model.outline import Outline
from optimus_lightning.model.packing import pack
from optimus_lightning.model.replay import Handover, LLMReplay, Notes, Replay
from optimus_lightning.model.seeding import mix
from optimus_lightning.plan.placement import Placement
from optimus_lightning.runtime.tools import Step, Tools
from optimus_lightning.runtime.window import Shared
from optimus_lightning.schedule.graph import Task

Prepared = tuple[Replay, Callable[[], Any]]


def llm_call(tools: Tools, step: Step, placement: Placement, task: Task, mb: Shared, values: list[Any]) -> Prepared:
    chunks, index = placement.chunks[task.kind.module], task.kind.chunk
    features: dict[str, list[Any]] = {}
    for piece, result in zip(mb.size.pieces, values, strict=True) if not index else ():
        features.setdefault(piece.encoder, []).append(result)
    received = values[0] if index else Handover(None, features, Notes())
    arguments = (tools.stand_ins, tools.seeder, chunks[index], mb.seed, received, tools.probe)
    replay: Replay
    if not placement.generators or index < len(chunks) - 2:
        replay = LLMReplay(*arguments)
    else:
        replay = Opening(*arguments) if index < len(chunks) - 1 else Closing(values[1:], *arguments)
    batch = mb.skeleton.build(tools.stand_ins.device)
    return replay, lambda: step.loss(batch, mb.arguments, mb)


def piece_call(tools: Tools, step: Step, placement: Placement, task: Task, mb: Shared, value: Any) -> Prepared:
    """Of an encoder or a generator. ``value`` is its call for the first chunk, and a handover for the others."""
    (module, index, _), anatomy, device = task.kind, tools.stand_ins.anatomy, tools.stand_ins.device
    chunks, encoder, follows = placement.chunks[module], anatomy.encoders[module], module in anatomy.following
    received, given = value, value.carried if index else value
    if not index:
        carried = given if len(chunks) > 1 else None
        with step.precision():
            received = Handover(
                None, tools.outliner.outline(module, given) if carried and not follows else carried, Notes()
            )
    given, dtype = given if follows else (given, mb.autocasts.get(module))
    seed = mix(mb.seed, list(anatomy.encoders).index(module), mb.size.piece(task.piece or 0).start, 3)
    # It may edit its arguments in place, and they may be passed on or share a storage.
    arguments: Call = given.call(device) if isinstance(given, Outline) else pack(given).map(Tensor.clone).unpack()

    def call() -> Any:
        with torch.autocast(device.type, dtype, dtype is not None, cache_enabled=False):
            result = encoder.function()(*arguments.args, **arguments.kwargs)
            return checked_loss(module, result) if follows else encoder.items.trim(result)

    return Replay(tools.stand_ins, tools.seeder, module, chunks[index], seed, received), call
