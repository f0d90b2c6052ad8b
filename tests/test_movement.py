"""Where encoder work really runs, what travels, and what stays in memory."""

import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import toy
from support.toy import LAYOUT, Toy, collate
from support.training import loader, make_trainer

from optimus_lightning import Plan
from optimus_lightning.parallel import wire
from optimus_lightning.parallel.transport import Transport

SKEWED = [0, 1, 2, 4, 8, 1, 0, 1]


def fit(module, counts, schedule, steps=1):
    """Costs stay analytic, so that the schedule does not depend on the machine."""
    samples = [toy.sample(n, images=count, text=20) for n, count in enumerate(counts * steps)]
    trainer = make_trainer({"layout": LAYOUT, "schedule": schedule, "microbatch_size": 1}, deterministic=True)
    try:
        trainer.fit(module, loader(samples, collate, len(counts) // dist.get_world_size()))
    finally:
        torch.use_deterministic_algorithms(False)


def live_images(counts, schedule):
    """The most images whose inner activations were alive at once."""
    module, live, peaks = Toy(), [], [0]

    def note(_, args, output):
        if not output.is_meta:
            live.append((weakref.ref(args[0].untyped_storage()), len(output)))
            peaks.append(sum(images for storage, images in live if storage() is not None))

    module.vision.blocks[1].out.register_forward_hook(note)
    fit(module, counts, schedule)
    assert all(storage() is None for storage, _ in live)
    return max(peaks)


@pytest.mark.parametrize("schedule", ["first_stage", "balanced", "phases", "optimus", "auto"])
@pytest.mark.parametrize("counts", [SKEWED, [2] * 8])
def test_live_encoder_activations_do_not_grow(ranks, schedule, counts):
    few, many = (max(ranks(2).run(live_images, counts=counts * n, schedule=schedule)) for n in (1, 10))
    assert 0 < many <= few


def encoded_images(schedule):
    module, images = Toy(), []
    module.vision.patch.register_forward_hook(lambda _, args, out: None if out.is_meta else images.append(len(out)))
    sent, flatten = [], wire.flatten

    def spy(tensors, device):
        sent.extend(len(tensor) for tensor in tensors if tensor.shape[1:] == (12, 6))
        return flatten(tensors, device)

    with mock.patch.object(wire, "flatten", spy):
        fit(module, [8, 0, 0, 0] * 2, schedule)  # rank 0 loads them all
    return sum(images), sum(sent)


@pytest.mark.parametrize("schedule", ["phases", "optimus"])
def test_images_are_shared_out_and_sent_once(ranks, schedule):
    encoded, sent = zip(*ranks(4).run(encoded_images, schedule=schedule), strict=True)
    assert sum(encoded) == 16 and min(encoded[1:]) > 0
    assert sent == (16 - encoded[0], 0, 0, 0)


def test_first_stage_keeps_the_images_there(ranks):
    assert ranks(4).run(encoded_images, schedule="first_stage") == [(16, 0), (0, 0), (0, 0), (0, 0)]


def pixels_sent(strategy, masked=False):
    """How many images this rank sends to another stage, and to a lane of its own."""
    module, sent, send = Toy(), [0, 0], Transport.send
    if masked:  # an encoder that needs its pixels again at its end
        forward = module.vision.forward
        module.vision.forward = lambda items: forward(items) * items[:, :2, :1].sign()

    def spy(transport, key, target, packed):
        near = target // strategy["llm"].tp == dist.get_rank() // strategy["llm"].tp
        sent[near] += sum(len(tensor) for tensor in packed.tensors if tensor.shape[1:] == (12, 6))
        send(transport, key, target, packed)

    samples = [toy.sample(n, images=2) for n in range(2 * dist.get_world_size())]
    with mock.patch.object(Transport, "send", spy):
        make_trainer({"layout": LAYOUT, **strategy}).fit(module, loader(samples, collate, 2))
    return sent


@pytest.mark.parametrize(
    "strategy",
    [
        {"llm": Plan(pp=2, tp=2), "encoders": {"vision": Plan(pp=2, tp=2)}},
        {"llm": Plan(pp=4), "encoders": {"vision": Plan(pp=4)}},
        {"llm": Plan(pp=4, layers=(0, 0, 4, 4)), "encoders": {"vision": Plan(layers=(1, 3, 0, 0))}},
    ],
    ids=str,
)
def test_pixels_leave_a_stage_at_most_once(ranks, strategy):
    far = [far for far, _ in ranks(4).run(pixels_sent, strategy=strategy)]
    assert far == [0] * strategy["llm"].tp + [4] * (4 - strategy["llm"].tp)


def test_an_encoder_that_reads_its_pixels_again_still_gets_them(ranks):
    strategy = {"llm": Plan(pp=2), "encoders": {"vision": Plan(pp=2)}}
    assert ranks(2).run(pixels_sent, strategy=strategy, masked=True)[0][0] > 0


def test_tensors_and_long_headers_survive_the_wire():
    tensors = [torch.tensor(True), torch.arange(6).view(2, 3).T, torch.zeros(0, 3), torch.ones(3, dtype=torch.bfloat16)]
    host = torch.device("cpu")
    for sent in (tensors, *([tensor] for tensor in tensors)):
        received = wire.unflatten(wire.flatten(sent, host), [wire.Described.of(tensor) for tensor in sent], host)
        torch.testing.assert_close(received, sent, rtol=0, atol=0)
    for value in ("short", "long" * wire.FRAME):
        first, *rest = wire.to_frames(value)
        assert wire.overflow(first) == sum(map(len, rest))
        assert wire.from_frames([first, *rest]) == value


def test_the_strategy_imports_without_hydra_and_transformers():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['hydra', 'omegaconf', 'transformers', 'peft', 'sklearn']))"
    # torchmetrics and Lightning also consult package metadata, which a real environment without them would lack.
    unlisted = (
        "from lightning_utilities.core.imports import RequirementCache as R; known = R.__bool__; "
        "R.__bool__ = lambda r: known(r) and not str(r.requirement).startswith(('hydra', 'omegaconf', 'transformers'))"
    )
    check = (
        "import optimus_lightning, lightning; lightning.Trainer(strategy='optimus', accelerator='cpu', logger=False)"
    )
    assert subprocess.run([sys.executable, "-c", f"{hidden}; {unlisted}; {check}"], timeout=120).returncode == 0
