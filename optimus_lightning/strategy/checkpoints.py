"""The format of saved checkpoints: an ordinary Lightning checkpoint of the whole model, with a version."""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from typing_extensions import override

from optimus_lightning.parallel.consensus import Attempt
from optimus_lightning.parallel.groups import host_world
from optimus_lightning.plan.errors import OptimusError
from optimus_lightning.strategy.base import EngineStrategy
from optimus_lightning.strategy.optimizers import LocalOptimizer

FORMAT_KEY = "optimus_format"
FORMAT = 1


def stamp(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    return {**checkpoint, FORMAT_KEY: FORMAT}


def check_format(checkpoint: Mapping[str, Any], path: object) -> None:
    """A checkpoint without a version comes from another strategy, and has the same layout."""
    found = checkpoint.get(FORMAT_KEY, FORMAT)
    if found != FORMAT:
        raise OptimusError(
            f"{path} has checkpoint format {found!r}, but this release reads format {FORMAT}. "
            "Upgrade optimus-lightning."
        )


class Checkpointing(EngineStrategy):
    _local_optimizers: list[LocalOptimizer]

    def full_state_dict(self) -> dict[str, Any]:
        """The unsplit weights, on the CPU. All ranks must call it. Rank 0 gets them, and the others get ``{}``."""
        return self._engine.residency.full_state_dict()

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        return self.full_state_dict()

    @override
    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        index = self.optimizers.index(getattr(optimizer, "_optimizer", optimizer))
        return self._local_optimizers[index].full_state_dict(self._engine.groups)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        attempt = Attempt()
        with attempt.guard():
            super().save_checkpoint(stamp(checkpoint), filepath, storage_options)
        attempt.settle(self._engine.groups.host_world)
        self._profiler = None

    def _finish_saving(self) -> None:
        """Wait until every asynchronous save is complete, and raise if one failed."""
        self.checkpoint_io.teardown()

    @override
    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        attempt = Attempt()
        with attempt.guard():
            checkpoint = super().load_checkpoint(checkpoint_path, weights_only)
            check_format(checkpoint, checkpoint_path)
        attempt.settle(host_world(self._timeout))
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        absent = {name for name, p in self._module.named_parameters(remove_duplicate=False) if p.is_meta}
        state = {key: value.to("meta") if key in absent else value for key, value in checkpoint["state_dict"].items()}
        self._module.load_state_dict(state, strict=strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for local, state in zip(self._local_optimizers, checkpoint["optimizer_states"], strict=False):
            local.load_full_state_dict(state)
