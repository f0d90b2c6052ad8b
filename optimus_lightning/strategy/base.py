"""The state that the strategy's parts share."""

import lightning.pytorch as pl
from lightning.pytorch.strategies import DDPStrategy

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.runtime.engine import Engine
from optimus_lightning.runtime.profiler import Profiler
from optimus_lightning.strategy.optimizers import LocalOptimizer


class EngineStrategy(DDPStrategy):
    """DDP's launcher and process group, around a model that ``setup`` has cut."""

    _built: Engine | None = None
    _local_optimizers: list[LocalOptimizer]
    _by_replica = False  # whether the ranks of a replica load the same training batches, of which the first's count
    _profiler: Profiler | None = None  # times the step under way; None restarts it at the next batch
    _seed = 0  # with the step number, it seeds the random draws inside the parts

    @property
    def _engine(self) -> Engine:
        if self._built is None:
            raise OptimusError("The model is not set up yet. Call this during or after trainer.fit or validate.")
        return self._built

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module
