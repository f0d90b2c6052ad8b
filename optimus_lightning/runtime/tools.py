"""What computing a task takes, beside its inputs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from optimus_lightning.model.flops import FlopLedger
from optimus_lightning.model.outline import Outliner
from optimus_lightning.model.probe import Probe
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns
from optimus_lightning.model.weighing import Weighing
from optimus_lightning.plan.costs import Kind
from optimus_lightning.runtime.guests import guest_threads
from optimus_lightning.runtime.window import Shared


class Step(Protocol):
    """The user's side of a step."""

    def precision(self) -> AbstractContextManager[Any]:
        """What each forward runs in, such as autocast."""

    def loss(self, batch: Any, arguments: tuple[Any, ...], microbatch: Shared | None) -> Tensor:
        """Run the step. ``microbatch`` is None where the call only serves to catch the encoders' arguments."""


@dataclass
class Tools:
    """What a rank keeps from step to step. FLOPs are counted only if there are ``ledgers``.

    Attributes:
        collectives: How many the latest task of each kind made.
        stream: The second CUDA stream, on which guests run.
    """

    stand_ins: StandIns
    seeder: Seeder
    probe: Probe
    outliner: Outliner
    weighing: Weighing
    stream: Any = None
    ledgers: dict[Any, FlopLedger] | None = None
    collectives: dict[Kind, int] = field(default_factory=dict)
    threads: ThreadPoolExecutor = field(default_factory=guest_threads)
