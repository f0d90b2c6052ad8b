"""Modules that follow the LLM, and encoders that every layer reads."""

from dataclasses import replace

import pytest
import torch.distributed as dist
from support import drawing, steps, toy
from support.training import (
    Observer,
    assert_close,
    assert_same_weights,
    compare,
    loader,
    make_trainer,
    one_process,
    windows,
)

from optimus_lightning import MFU, Layout, Plan
from optimus_lightning.errors import OptimusError


def drawn(**arguments):
    world, observer = dist.get_world_size(), Observer()
    samples = toy.mixed_samples(4 * world)
    strategy = {"layout": drawing.LAYOUT, "microbatch_size": 1, "loss_weight": "samples"} | arguments
    callbacks = [observer, MFU()] if strategy.get("schedule") == "optimus" else [observer]
    trainer = make_trainer(strategy, callbacks=callbacks)
    trainer.fit(drawing.Drawing(), loader(samples, drawing.collate, 2))
    batches = [[drawing.collate(window[rank::world]) for rank in range(world)] for window in windows(samples, 2)]
    reference = one_process(drawing.RankByRank(), batches)
    for held, expected in zip(observer.gradients, reference.gradients, strict=True):
        for name, gradient in held.items():
            assert (gradient is None) == (expected[name] is None), name
            if gradient is not None:
                assert_close(gradient, expected[name], 2e-4, name)
    assert [metrics["loss"] for metrics in observer.metrics] == pytest.approx(reference.losses, rel=1e-4)
    assert_same_weights(trainer, reference.module)
    return observer.metrics[0]["painted"]


def every_schedule():
    painted = [drawn(schedule=name) for name in ("auto", "first_stage", "balanced", "phases", "optimus", "dip")]
    painted += [drawn(llm=Plan(pp=1)), drawn(encoders={"painter": Plan(pp=2)}), drawn(memory_limit=1.5e5)]
    assert painted == pytest.approx([painted[0]] * len(painted), rel=1e-4) and painted[0] > 0


def test_generators_match_one_process_under_every_schedule(ranks):
    ranks(2).run(every_schedule)


def apart():
    drawn(schedule="disttrain", layout=replace(drawing.LAYOUT, generators={"painter": drawing.GENERATORS["painter"]}))
    drawn(llm=Plan(pp=2), encoders={"painter": Plan(pp=2)})


def test_generators_on_stages_of_their_own_and_across_replicas(ranks):
    ranks(4).run(apart)


class AnyOrder(steps.Toy):
    """Calls a generator before the LLM, twice, and on the embeddings. The other one returns no loss."""

    strategy = steps.Toy.strategy | {"layout": drawing.LAYOUT}

    def build(self):
        self.painter, self.sketcher = drawing.Painter(), drawing.Painter()
        self.sketcher.forward = lambda condition, targets: condition.tanh()

    def collate(self, numbers):
        return drawing.collate([toy.sample(n, images=n % 2, text=2 + n % 5) for n in numbers])

    def training_step(self, batch, batch_idx):
        embedded = self.inputs(batch)
        early = self.painter(embedded[:, 0], batch["targets"])
        condition = self.decode(embedded)[:, 0]
        return early * self.painter(condition, batch["targets"]) + self.sketcher(condition, batch["targets"]).mean()


def test_generators_may_be_called_in_any_order(ranks):
    ranks(2).run(steps.check, case=AnyOrder)


def under_tensor_parallelism():
    with pytest.raises(OptimusError, match="tensor-parallel"):
        drawn(llm=Plan(tp=2))


def test_tensor_parallelism_is_refused(ranks):
    ranks(2).run(under_tensor_parallelism)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"generators": ["painter"]}, "maps names"),
        ({"generators": {"llm": "painter"}}, "is taken"),
        ({"generators": {"vision": "painter"}, "encoders": toy.ENCODERS}, "in both"),
        ({"generators": {"painter": drawing.CONTEXT}}, "cross_attention"),
    ],
)
def test_bad_layouts(arguments, pattern):
    with pytest.raises(OptimusError, match=pattern):
        Layout(layers="layers", **arguments)


def without_items(samples):
    return {key: value for key, value in drawing.collate(samples).items() if key not in ("images", "clips")}


def attending():
    for schedule in ("auto", "balanced"):
        strategy = {"layout": drawing.ATTENDING, "schedule": schedule}
        compare(drawing.Attending, toy.mixed_samples(8), without_items, strategy)


def test_features_that_every_layer_reads(ranks):
    ranks(2).run(attending)
