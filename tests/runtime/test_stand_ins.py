"""The model is changed once for a run, in a way that copies, later patches and the debugging tools get along with."""

import copy
import logging
import pickle
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from support.habits import BARE, SPLIT, STAGES, Module, as_under_ddp, fit


class CopiesItself(Module):
    """A copy's forward must use the copy's weights."""

    def on_train_epoch_end(self):
        batch = next(iter(self.trainer.train_dataloader))
        for twin in (copy.deepcopy(self.model), pickle.loads(pickle.dumps(self.model.lm_head))):
            for parameter in twin.parameters():
                parameter.data.mul_(0.5)
            given = batch if hasattr(twin, "config") else {"input": torch.ones(twin.in_features)}
            with torch.no_grad():
                self.seen.append(twin(**given)[0])

    def afterwards(self, trainer):
        assert not any({"forward", "log", "get_image_features"} & vars(each).keys() for each in self.model.modules())


class WrapsALayerLater(Module):
    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx == 1:
            layer = self.model.model.language_model.layers[-1]
            forward = layer.forward
            layer.forward = lambda *args, **kwargs: 2 * forward(*args, **kwargs)


class ScalesByABuffer(Module):
    """DDP starts each step from rank 0's buffers."""

    def build(self):
        self.register_buffer("average", torch.ones(()))

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.average.data.lerp_(loss.detach() * (1 + self.global_rank), 0.5)
        self.seen.append(self.average.clone())
        return loss / self.average.clone()

    def afterwards(self, trainer):
        dist.broadcast(self.average, 0)


@pytest.mark.parametrize("case", [CopiesItself, WrapsALayerLater, ScalesByABuffer])
@pytest.mark.parametrize("strategy", [BARE, STAGES, SPLIT], ids=["bare", "pp=2", "tp=2"])
def test_as_under_ddp(ranks, case, strategy):
    ranks(2).run(as_under_ddp, case=case, strategy=strategy)


def observed_actions():
    logger, handler = logging.getLogger("optimus_lightning.actions"), BufferingHandler(9999)
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        fit(Module, STAGES | {"schedule": "gpipe"}, max_steps=1)
    finally:
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)
    with torch.profiler.profile() as profile:
        fit(Module, STAGES | {"schedule": "gpipe"}, max_steps=1)
    return [record.getMessage() for record in handler.buffer], {event.name for event in profile.events()}


def test_each_action_is_logged_and_is_a_range_in_the_profiler(ranks):
    for rank, (lines, ranges) in enumerate(ranks(2).run(observed_actions)):
        assert lines.index(f"rank {rank}: {rank}F0") < lines.index(f"rank {rank}: {rank}B0")
        assert {line.partition(": ")[2] for line in lines} <= ranges
