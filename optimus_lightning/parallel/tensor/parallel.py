"""All of a model's split modules on this rank."""

from collections.abc import Iterator
from contextlib import contextmanager

from optimus_lightning.model.patching import patched
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.spec import ModelSpec
from optimus_lightning.parallel.residency import Residency
from optimus_lightning.parallel.tensor.guards import in_step
from optimus_lightning.parallel.tensor.lanes import TeamLanes
from optimus_lightning.parallel.tensor.modules import SplitModule
from optimus_lightning.plan.placement import FIRST, LAST, LLM

_ROUNDS = 4


class TensorParallel:
    """
    Attributes:
        groups: For each part that is split, the ranks that split it.
    """

    def __init__(self, spec: ModelSpec, residency: Residency, seeder: Seeder, overlapped: bool) -> None:
        """``overlapped`` hides traffic behind the module's own products, where no encoder work would fill its gaps."""
        self.groups = {name: TeamLanes(team) for name, team in residency.groups.lanes.items()}
        self._modules = [
            SplitModule(splitting, group, seeder, _ROUNDS if overlapped else 1)
            for name, group in self.groups.items()
            if (splitting := spec.parts[name].splitting) is not None
        ]
        self.groups |= dict.fromkeys((FIRST, LAST), self.groups[LLM]) if LLM in self.groups else {}
        self._split = [(w.name, w.parameter) for w in residency.weights if w.part.split and not w.parameter.is_meta]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For one batch. The router's stand-ins go on top."""
        with patched(patch for module in self._modules for patch in module.patches()), in_step(self._split):
            yield
