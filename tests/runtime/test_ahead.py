"""With a loader that has workers, a pipeline's next step is planned during this one."""

import multiprocessing
import time
from unittest import mock

import lightning.pytorch as pl
import torch.distributed as dist
from support.toy import ENDS_IN_STEP, Toy, collate, sample
from support.training import assert_same_weights, make_trainer, one_process, windows
from torch.utils.data import DataLoader

from optimus_lightning import Plan
from optimus_lightning.runtime.scheduler import Scheduler


class Patient(pl.Callback):
    """Waits for the plan, which training itself never does. Rank 1 loses its own after step 4."""

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        background, deadline = trainer.strategy._engine.scheduler._background, time.monotonic() + 30
        while 2 <= batch_idx < 5 and background._found[0] != background._job and time.monotonic() < deadline:
            time.sleep(0.01)
        if batch_idx == 4 and dist.get_rank():
            background.take()


def planned_in_their_own_step():
    samples = [sample(index, images=index % 3, clips=1, text=4 + index // 4) for index in range(24)]
    data = DataLoader(samples[dist.get_rank() :: 2], 2, collate_fn=collate, num_workers=1)
    trainer, steps = make_trainer({"layout": ENDS_IN_STEP, "encoders": Plan(pp=1)}, callbacks=[Patient()]), []

    def plan(scheduler, *args, real=Scheduler._plan):
        steps.append(trainer.global_step)
        return real(scheduler, *args)

    daemon = mock.patch.dict(multiprocessing.current_process()._config, daemon=False)
    with daemon, mock.patch.object(Scheduler, "_plan", plan):
        trainer.fit(Toy(), data)
    assert_same_weights(trainer, one_process(Toy(), map(collate, windows(samples, 2))).module)
    return sorted(set(steps))


def test_a_plan_that_all_ranks_have_ready_is_used(ranks):
    assert ranks(2).run(planned_in_their_own_step) == [[0, 1, 2, 5]] * 2
