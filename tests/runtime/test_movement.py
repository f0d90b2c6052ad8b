"""Where encoder work really runs, what travels, and what stays in memory."""

import subprocess
import sys
import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import toy
from support.toy import ENDS_IN_STEP, Toy, collate
from support.training import Observer, compare, loader, make_trainer

from optimus_lightning import Plan
from optimus_lightning.distributed import wire
from optimus_lightning.distributed.transport import Transport

SKEWED = [0, 1, 2, 4, 8, 1, 0, 1]


def fit(module, counts, schedule, batch_size):
    """Two windows, each of samples with these image counts. Costs are measured from the second on, so none is used."""
    samples = [toy.sample(n, images=count, text=20) for n, count in enumerate(counts * 2)]
    strategy = {"layout": ENDS_IN_STEP, "schedule": schedule, "microbatch_size": 1}
    trainer = make_trainer(strategy, accumulate_grad_batches=len(counts) // dist.get_world_size() // batch_size)
    trainer.fit(module, loader(samples, collate, batch_size))


@contextmanager
def watching(watched, note):
    """Note the outputs with gradients, so not those of checks. A hook would keep the encoder with its step."""
    forward = type(watched).forward

    def spy(module, hidden):
        output = forward(module, hidden)
        if module is watched and torch.is_grad_enabled() and not output.is_meta:
            note(output)
        return output

    with mock.patch.object(type(watched), "forward", spy):
        yield


def live_images(counts, schedule):
    """The most images whose inner activations were alive at once."""
    module, live, peaks = Toy(depth=2), [], [0]

    def note(hidden):
        live.append((weakref.ref(hidden.untyped_storage()), len(hidden)))
        peaks.append(sum(images for storage, images in live if storage() is not None))

    with watching(module.vision.blocks[1].norm, note):
        fit(module, counts, schedule, batch_size=2)
    assert all(storage() is None for storage, _ in live)
    return max(peaks)


@pytest.mark.parametrize("schedule", ["first_stage", "balanced", "phases", "optimus", "auto"])
@pytest.mark.parametrize("counts", [SKEWED, [2] * 8])
def test_live_encoder_activations_do_not_grow_with_the_window(ranks, schedule, counts):
    few, many = (max(ranks(2).run(live_images, counts=counts * n, schedule=schedule)) for n in (2, 5))
    assert 0 < many <= few


def encoded_images(schedule):
    """Those of the second step, as the first also sends the images for its checks."""
    module, images, sent, flatten = Toy(), [0, 0], [0, 0], wire.flatten

    def spy(tensors, device):
        sent[module.global_step > 0] += sum(len(tensor) for tensor in tensors if tensor.shape[1:] == (12, 6))
        return flatten(tensors, device)

    def note(items):
        images[module.global_step] += len(items)

    with mock.patch.object(wire, "flatten", spy), watching(module.vision.patch, note):
        fit(module, [8, 0, 0, 0] * 2, schedule, batch_size=2)  # rank 0 loads them all
    return images[1], sent[1]


@pytest.mark.parametrize("schedule", ["phases", "optimus"])
def test_images_are_shared_out_and_sent_once(ranks, schedule):
    encoded, sent = zip(*ranks(4).run(encoded_images, schedule=schedule), strict=True)
    assert sum(encoded) == 16 and min(encoded[1:]) > 0
    assert sent == (16 - encoded[0], 0, 0, 0)


def test_first_stage_keeps_the_images_there(ranks):
    assert ranks(4).run(encoded_images, schedule="first_stage") == [(16, 0), (0, 0), (0, 0), (0, 0)]


class Masked(toy.Tower):
    """Needs its pixels again at its end."""

    def forward(self, items):
        return super().forward(items) * items[:, :2, :1].sign()


def with_a_masked_tower():
    module = Toy()
    module.vision = Masked(4)
    return module


def pixels_sent(strategy):
    """How many images this rank sends to another stage in the second step."""
    sent, send, tp = [0, 0], Transport.send, strategy["llm"].tp
    steps = Observer()

    def spy(transport, key, target, packed):
        if packed is not None and target // tp != dist.get_rank() // tp:
            sent[len(steps.gradients)] += sum(len(tensor) for tensor in packed.tensors if tensor.shape[1:] == (12, 6))
        send(transport, key, target, packed)

    samples = [toy.sample(n, images=2) for n in range(4 * dist.get_world_size())]
    with mock.patch.object(Transport, "send", spy):
        compare(with_a_masked_tower, samples, collate, {"layout": ENDS_IN_STEP, **strategy}, callbacks=[steps])
    return sent[1]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ({"llm": Plan(pp=2, tp=2), "encoders": {"vision": Plan(pp=2, tp=2)}}, [16, 16, 8, 8]),
        ({"llm": Plan(pp=4), "encoders": {"vision": Plan(pp=4)}}, [16, 20, 20, 4]),
        ({"llm": Plan(pp=4, layers=(0, 0, 4, 4)), "encoders": {"vision": Plan(layers=(1, 3, 0, 0))}}, [16, 4, 4, 4]),
    ],
    ids=str,
)
def test_pixels_reach_each_stage_of_their_encoder_once(ranks, strategy, expected):
    """Each rank sends its own 4 images to the encoder's first stage, and each stage but its last passes all 16 on."""
    assert ranks(4).run(pixels_sent, strategy=strategy) == expected


def test_tensors_and_long_headers_survive_the_wire():
    tensors = [torch.tensor(True), torch.arange(6).view(2, 3).T, torch.zeros(0, 3), torch.ones(3, dtype=torch.bfloat16)]
    host = torch.device("cpu")
    for sent in (tensors, *([tensor] for tensor in tensors)):
        received = wire.unflatten(wire.flatten(sent, host), [wire.TensorMeta.of(tensor) for tensor in sent], host)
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
