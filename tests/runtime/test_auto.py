"""What ``auto``, ``dip`` and ``disttrain`` add to a step, against one process."""

import random
import re
import time
from dataclasses import replace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
from support import families, toy
from support.toy import ENDS_IN_STEP, LAYOUT, Toy, collate, sample
from support.training import (
    OWN_SCHEDULE,
    Observer,
    assert_same_weights,
    compare,
    compare_unobserved,
    loader,
    make_trainer,
)
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from optimus_lightning import OptimusStrategy, Plan
from optimus_lightning.bench.memory import PeakMemory
from optimus_lightning.errors import OptimusError
from optimus_lightning.model.patching import patched
from optimus_lightning.planner.costs import CPU
from optimus_lightning.runtime import setup
from optimus_lightning.runtime.linears import Postponed
from optimus_lightning.schedule.policies.recompute import peak
from optimus_lightning.schedule.presets import PRESETS


class Schedules(pl.Callback):
    """Keeps each step's simulation. With ``only``, that policy has no rivals."""

    def __init__(self, only=None):
        self.only, self.steps = only, []

    def on_train_start(self, trainer, module):
        scheduler = trainer.strategy._engine.scheduler
        if self.only:
            scheduler.presets = (PRESETS[self.only],)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.steps.append(trainer.strategy._engine_run.training.outcome.simulation)


def run(build=Toy, samples=None, steps=2, only=None, options=None, **arguments):
    seen, samples = Schedules(only), samples or toy.mixed_samples(3 * steps * dist.get_world_size())
    strategy = {"layout": ENDS_IN_STEP, "microbatch_size": 1} | (OWN_SCHEDULE if only == "auto" else {}) | arguments
    compare(build, samples, collate, strategy, 3, callbacks=[seen], **options or {})
    return seen.steps


def edited_in_place():
    module = Toy(tied=True)
    module.layers[2].out = nn.Sequential(module.layers[2].out, nn.ReLU(inplace=True))
    module.layers[3].qkv.weight.register_hook(lambda gradient: 2 * gradient)
    return module


def split_backwards():
    computed, compute = [], Postponed.compute
    Postponed.compute = lambda self: computed.append(compute(self))
    try:
        for llm in (Plan(v_shape=True), Plan(interleave=1), Plan(interleave=2)):
            computed.clear()
            assert run(edited_in_place, only="auto", llm=llm)[0].schedule.slices()
            assert computed
        run(only="auto", llm=Plan(v_shape=True), encoders=Plan(pp=2), layout=LAYOUT)
        run(only="auto", options={"precision": "bf16-mixed", "tolerance": 0.1})
        strategy = {"layout": ENDS_IN_STEP, "llm": Plan(pp=2)} | OWN_SCHEDULE
        computed.clear()
        compare_unobserved(
            Toy, toy.mixed_samples(4), collate, strategy, deterministic=True, callbacks=[Schedules("auto")]
        )
        in_one_step = len(computed)
        # From the third step on, sharded weights are still on their way when the step begins.
        compare_unobserved(
            Toy, toy.mixed_samples(4) * 4, collate, strategy, deterministic=True, callbacks=[Schedules("auto")]
        )
        assert len(computed) == 5 * in_one_step > 0
    finally:
        Postponed.compute = compute
        torch.use_deterministic_algorithms(False)


def test_split_backwards(ranks):
    ranks(2).run(split_backwards)


def v_shapes():
    for schedule in ("optimus", "balanced"):
        placement = run(schedule=schedule, llm=Plan(v_shape=True))[0].graph.placement
        assert [placement.stage_of(position) for position in range(4)] == [0, 1, 1, 0]


def test_the_presets_run_in_a_v(ranks):
    ranks(2).run(v_shapes)


def moved(schedule):
    """The first replica loads all the images and the long rows, and one row holds most of the images."""
    images = [30, 4, 0, 0, 4, 4, 0, 0, 4, 0, 0, 0]
    samples = [sample(index, count, text=400 if count else 5) for index, count in enumerate(images * 2)]
    steps = run(samples=samples, only=schedule, schedule=schedule, llm=Plan(pp=2))
    graph, ranks = steps[-1].graph, steps[-1].ranks

    def any_abroad(calls):
        return any(
            ranks[task][0] // 2 != graph.batches[index].owner // 2 for index in range(4) for task, *_ in calls[index]
        )

    return any_abroad(graph.llm), any_abroad(graph.encoders)


@pytest.mark.parametrize(
    ("schedule", "rows", "images"), [("auto", True, False), ("optimus", True, True), ("dip", False, True)]
)
def test_work_moves_between_replicas(ranks, schedule, rows, images):
    """Only as much moves as evens out the load."""
    assert ranks(4).run(moved, schedule=schedule) == [(rows, images)] * 4


def units():
    for arguments, stages in (
        ({}, [{0}, {1}, {2, 3}]),
        ({"encoders": {"vision": Plan(pp=2)}, "layout": LAYOUT}, [{0, 1}, {2}, {3}]),
        ({"encoders": {"audio": Plan(dp=2)}}, [{0}, {1, 2}, {3}]),
    ):
        placement = run(schedule="disttrain", **arguments)[0].graph.placement
        assert [placement.stages(*placement.chunks[name]) for name in ("vision", "audio", "llm")] == stages
    samples = [families.sample("llava", seed, seed % 3, text=8 + seed) for seed in range(8)]
    strategy = {"schedule": "disttrain", "llm": Plan(tp=2)}  # long enough for rows to overlap their traffic
    compare(
        lambda: families.Wrapper(families.model("llava", num_key_value_heads=2)), samples, families.collate, strategy
    )


def test_disttrain_gives_each_module_its_own_stages(ranks):
    ranks(4).run(units)


class Augmented(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        drawn = sample(index + 100 * dist.get_rank(), images=index % 4)
        return drawn | {"images": drawn["images"] + torch.randn_like(drawn["images"])}


class Searched(pl.Callback):
    """Waits between steps until the search has a result, which training itself never does."""

    def __init__(self):
        self.results = 0

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        searcher, deadline = trainer.strategy._engine.scheduler._background, time.monotonic() + 30
        while batch_idx < 2 and searcher._found[0] != searcher._job and time.monotonic() < deadline:
            time.sleep(0.01)
        self.results, self.process = self.results + (searcher._found[0] == searcher._job), searcher._process
        if batch_idx == 1:
            trainer.save_checkpoint("ahead")


def looking_ahead():
    def fit(schedule, callbacks=(), **arguments):
        module, trainer = Toy(), make_trainer({"layout": ENDS_IN_STEP, "schedule": schedule}, callbacks=list(callbacks))
        torch.manual_seed(5)
        trainer.fit(module, StatefulDataLoader(Augmented(), 3, collate_fn=collate), **arguments)
        return trainer

    plain, searched = Toy(), Searched()
    plain.load_state_dict((trainer := fit("phases")).strategy.broadcast(trainer.strategy.full_state_dict()))
    assert_same_weights(fit("dip", [searched]), plain)
    assert searched.results >= 2 and searched.process.poll() is not None
    assert_same_weights(fit("dip", ckpt_path="ahead"), plain)


def test_dip_searches_ahead_without_moving_the_data(ranks):
    ranks(2).run(looking_ahead)


def limited(schedule):
    samples = [sample(index, images=2, text=60) for index in range(18)]
    with pytest.raises(OptimusError, match="least that would do") as caught:
        run(samples=samples, schedule=schedule, memory_limit=1000)
    least = int(re.search(r"would do is memory_limit=(\d+)", str(caught.value))[1])
    layers = []
    for limit in (least, 3 * least, 100 * least):
        last = run(samples=samples, schedule=schedule, memory_limit=limit)[-1]
        assert peak(last.graph, last.schedule) <= limit * (1 + 1e-5)
        layers.append(sum(thrift.layers for thrift in last.schedule.recomputed_layers.values()))
    assert layers[0] > layers[1] >= layers[2] == 0


@pytest.mark.parametrize("schedule", ["auto", "dip"])
def test_a_memory_limit_recomputes_only_what_it_needs(ranks, schedule):
    ranks(2).run(limited, schedule=schedule)


class Peak(pl.Callback):
    """The tensor memory that the second step takes."""

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if batch_idx == 1:
            self.memory = PeakMemory(torch.device("cpu"))
            self.memory.start()
            self.memory.reset_peak()

    def on_train_end(self, trainer, module):
        self.memory.stop()


def other_ways_to_save_memory():
    samples = [sample(index, images=1, text=200) for index in range(12)]
    peaks = [Peak(), Peak()]
    for limit, callback in zip((5e5, 4e7), peaks, strict=True):
        strategy = {"layout": ENDS_IN_STEP, "microbatch_size": 1, "memory_limit": limit}
        compare(Toy, samples, collate, strategy, 3, callbacks=[callback])
    assert peaks[0].memory.bytes < 0.7 * peaks[1].memory.bytes
    with patched([(setup, "CPU", replace(CPU, offload_bytes=1e15))]):
        assert any(
            each.offloaded for each in run(samples=samples, memory_limit=5e5)[-1].schedule.recomputed_layers.values()
        )
    run(samples=samples, memory_limit=5e5, llm=Plan(tp=2), layout=LAYOUT)


class Restless(nn.Module):
    """A layer that a second run would get wrong, unless it is given the first one's circumstances."""

    def __init__(self, how):
        super().__init__()
        self.how, self.linear = how, nn.Linear(toy.WIDTH, toy.WIDTH)
        self.register_buffer("scale", torch.ones(()))

    def forward(self, hidden, past_key_values=None):
        gain = {"random": random.random(), "buffer": self.scale.clone()}.get(self.how, past_key_values)
        self.scale.add_(1) if self.how == "buffer" else None
        return hidden + (gain * self.linear(hidden)).tanh()


class Prefixed(Toy):
    def __init__(self, how):
        super().__init__()
        self.layers, self.prefix = nn.ModuleList(Restless(how) for _ in range(2)), nn.Parameter(torch.ones(toy.WIDTH))

    def decode(self, hidden):
        for layer in self.layers:
            hidden = layer(hidden, past_key_values=self.prefix if layer.how == "prefix" else None)
        return hidden


def restless_layers():
    def norms(how, **arguments):
        observer, module = Observer(), Prefixed(how)
        trainer = make_trainer(
            {"layout": replace(ENDS_IN_STEP, column=(), row=(), heads=())} | arguments, callbacks=[observer]
        )
        trainer.fit(module, loader(toy.mixed_samples(4), collate, 2))
        return observer.norms

    for how in ("prefix", "random"):
        assert norms(how, memory_limit=1e9) == pytest.approx(norms(how), rel=1e-5)
    with pytest.raises(OptimusError, match="its buffers"):
        norms("buffer", memory_limit=1e9)


def test_recomputation_is_exact_or_refused(ranks):
    ranks(2).run(restless_layers)


def limited_family(family):
    """Hugging Face layers fill a cache, and the model may checkpoint them itself."""
    samples = families.mixed_samples(family, 8)
    for checkpointing in (False, True):

        def build(checkpointing=checkpointing):
            model = families.model(family)
            if checkpointing:
                model.gradient_checkpointing_enable()
            return families.Wrapper(model)

        compare(build, samples, families.collate, {"memory_limit": 1e8, "microbatch_size": 2})  # so with padding


@pytest.mark.parametrize("family", ["llava", "qwen3_vl"])
def test_a_family_under_a_memory_limit(ranks, family):
    ranks(2).run(limited_family, family=family)


def test_a_limit_frees_memory_offloads_and_works_under_tensor_parallelism(ranks):
    ranks(2).run(other_ways_to_save_memory)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ({"memory_limit": "8GB"}, "number of bytes"),
        ({"memory_limit": 0}, "number of bytes"),
        ({"memory_limit": 1e9, "schedule": "optimus"}, "Use 'auto' or 'dip'"),
    ],
)
def test_bad_memory_limits(arguments, pattern):
    with pytest.raises(OptimusError, match=pattern):
        OptimusStrategy(**arguments)


def schedules_of_equal_steps():
    steps = run(samples=[sample(index, 2) for index in range(6 * 10)], llm=Plan(pp=2))
    return len(steps), len({id(simulation) for simulation in steps})


def test_a_schedule_serves_again_for_the_same_sizes(ranks):
    for steps, schedules in ranks(2).run(schedules_of_equal_steps):
        assert steps == 10 and 4 < schedules < 9
