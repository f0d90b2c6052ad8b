"""All of a model's split modules on this rank."""

from collections.abc import Iterator
from contextlib import contextmanager

from optimus_lightning.model.patching import patched
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns
from optimus_lightning.parallel.residency import Residency
from optimus_lightning.parallel.tensor.guards import in_step
from optimus_lightning.parallel.tensor.lanes import TeamLanes
from optimus_lightning.parallel.tensor.modules import SplitModule
from optimus_lightning.plan.placement import LLM

_ROUNDS = 4


class TensorParallel:
    def __init__(self, stand_ins: StandIns, residency: Residency, seeder: Seeder, overlapped: bool) -> None:
        """``overlapped`` hides traffic behind the module's own products, where no encoder work would fill its gaps."""
        anatomy, self._modules = stand_ins.anatomy, []
        feeds = max((encoder.feeds for encoder in anatomy.encoders.values()), default=0)
        for name, team in residency.groups.lanes.items():
            lanes = stand_ins.lanes[name] = TeamLanes(team)
            whole_after, rounds = feeds if name == LLM else 0, _ROUNDS if overlapped else 1
            self._modules.append(SplitModule(anatomy.splittings[name], lanes, seeder, whole_after, rounds))
        self._split = [(w.name, w.parameter) for w in residency.weights if w.part.split and not w.parameter.is_meta]

    @contextmanager
    def installed(self) -> Iterator[None]:
        """For one step. The stand-ins go on top."""
        with patched(patch for module in self._modules for patch in module.patches()), in_step(self._split):
            yield
