"""``pytorch_lightning`` is a second copy of ``lightning.pytorch``, with classes of its own. These names cover both."""

from importlib import import_module
from typing import Any

import lightning.pytorch as pl
from lightning.pytorch.utilities.rank_zero import rank_zero_module

_log = rank_zero_module.log
other: Any = import_module("pytorch_lightning")
rank_zero_module.log = _log  # That import redirects Lightning's messages to its own logger.


def _both(module: str, *names: str) -> Any:
    modules = [import_module(f"{package.__name__}.{module}") for package in (pl, other)]
    return tuple(getattr(one, name) for one in modules for name in names)


AsyncPlugins = _both("plugins", "AsyncCheckpointIO")
Averagers = _both("callbacks", "StochasticWeightAveraging", "WeightAveraging")
ExceptionSavers = _both("callbacks", "OnExceptionCheckpoint")
KubeflowEnvironments = _both("plugins.environments", "KubeflowEnvironment")
LightningEnvironments = _both("plugins.environments", "LightningEnvironment")
MixedPlugins = _both("plugins", "MixedPrecision")
ModelCheckpoints = _both("callbacks", "ModelCheckpoint")
SamplerWrappers = _both("trainer.connectors.data_connector", "DistributedSamplerWrapper")
SIGTERMExceptions = _both("utilities.exceptions", "SIGTERMException")
SLURMEnvironments = _both("plugins.environments", "SLURMEnvironment")


class EitherCallback(pl.Callback, other.Callback):
    """A callback that the Trainers of both packages take."""


class OtherDDPStrategy(other.strategies.DDPStrategy, pl.strategies.DDPStrategy):
    """As a last base, it puts the other package's DDP in the place of this one's."""
