"""Makes ``strategy="optimus"`` a valid string."""

from contextlib import suppress

from lightning.pytorch.strategies import StrategyRegistry
from lightning.pytorch.utilities.rank_zero import rank_zero_module

from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.strategy.strategy import OptimusStrategy


def register() -> None:
    OptimusStrategy.register_strategies(StrategyRegistry)
    # Importing the other package redirects Lightning's messages to its own logger.
    log = rank_zero_module.log
    with suppress(ImportError):
        from pytorch_lightning.strategies import StrategyRegistry as OtherRegistry

        OtherRegistry.register("optimus", _wrong_package, description="Needs lightning.pytorch", override=True)
    rank_zero_module.log = log


def _wrong_package() -> None:
    raise OptimusError(
        "strategy='optimus' supports lightning.pytorch, not pytorch_lightning. "
        "Import Trainer and LightningModule from lightning.pytorch."
    )
