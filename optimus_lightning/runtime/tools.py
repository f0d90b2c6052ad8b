"""What a rank keeps from step to step to run its steps and tasks."""

from typing import Any

import torch

from optimus_lightning.distributed.tensor.modules import TensorParallel
from optimus_lightning.distributed.weights import ModelWeights
from optimus_lightning.model.effects import PartState
from optimus_lightning.model.flops import FlopLedger
from optimus_lightning.model.modes import Modes
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.planner.choice import Choice
from optimus_lightning.runtime.linears import Linears
from optimus_lightning.runtime.routing import Router
from optimus_lightning.runtime.shortcuts import Shortcuts
from optimus_lightning.schedule.actions import Kind


class Tools:
    """The model's parts and this rank's helpers for them, which steps and stages share.

    Attributes:
        tp_groups: For each part that tensor parallelism splits, the ranks that split it.
        local: The parts whose weights this rank holds whole, so that a call can stay with its step.
        vocabularies: The sizes of the embeddings, by which a head is known.
        ledgers: FLOPs are counted only if there are any.
        collectives: How many the latest task of each kind made.
        stream: The second CUDA stream, on which overlapped tasks run.
    """

    def __init__(self, spec: ModelSpec, model_weights: ModelWeights, choice: Choice, shortcuts: Shortcuts) -> None:
        placement, device, stage = choice.placement, model_weights.device, model_weights.groups.stage
        self.spec, self.placement, self.device, self.shortcuts = spec, placement, device, shortcuts
        self.seeder, self.linears = Seeder(device), Linears(spec.root, fuses=placement.grid.tp == 1)
        self.tensor_parallel = TensorParallel(spec, model_weights, self.seeder, choice.preset.overlaps_tp)
        self.tp_groups = tp_groups = self.tensor_parallel.groups
        self.router, self.modes = Router(spec, device), Modes(spec.root)
        self.vocabularies = frozenset(
            m.num_embeddings for m in spec.root.modules() if isinstance(m, torch.nn.Embedding)
        )
        self.states = {name: PartState(spec, name) for name in spec.parts}
        held = (name for name in spec.parts if all(placement.holds(stage, c) for c in spec.chunks(placement, name)))
        self.local = frozenset(held).difference(tp_groups)
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" and placement.grid.tp > 1 else None
        self.ledgers: dict[Any, FlopLedger] | None = None
        self.collectives: dict[Kind, int] = {}
