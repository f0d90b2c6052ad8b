"""Rows with several documents, and the trimming of padding."""

from functools import partial

import peft
import pytest
import torch
from support import families, toy
from support.steps import UNTRIMMED, Llava, assert_says, cases, check, notices
from support.training import compare, loader, make_trainer
from torch.nn import functional as F

from optimus_lightning import MFU, Plan
from optimus_lightning.model.dividing import divisions
from optimus_lightning.model.trees import Arguments
from optimus_lightning.runtime.dispatch import Dispatch

pytestmark = pytest.mark.timeout(150)

PP2 = {"llm": Plan(pp=2), "microbatch_size": 2}
BOUNDARIES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
# The images of each document of each row. A rank gets every second row.
ROWS = ([1, 0, 2], [0, 0], [0], [2, 1], [0, 1], [1], [0, 0, 0], [0, 3])


def documents(family, counts=(2, 0, 0, 1, 1, 3, 0, 0)):
    return [families.sample(family, index, count, 2 + index % 5) for index, count in enumerate(counts)]


def rows_of(family):
    return [
        [families.sample(family, 10 * row + index, count, 2 + (row + index) % 4) for index, count in enumerate(counts)]
        for row, counts in enumerate(ROWS)
    ]


def without(batch, *keys):
    return {key: value for key, value in batch.items() if key not in keys}


def block_mask(numbers):
    return (numbers[:, None, :, None] == numbers[:, None, None, :]).tril()


def packed(rows, *styles):
    batch = families.pack_rows(rows)
    positions = batch["position_ids"]
    if "mask" in styles:
        batch["attention_mask"] = torch.where(block_mask(batch["seq_idx"]), 0.0, torch.finfo(torch.float32).min)
    if "three axes" in styles or "four axes" in styles:
        axes = [positions, positions // 2, positions // 3, positions % 5]
        batch["position_ids"] = torch.stack(axes if "four axes" in styles else axes[1:])
    return batch if "boundaries" in styles else without(batch, *BOUNDARIES, "seq_idx")


class Uncached(families.Wrapper):
    """With a cache, transformers does not look for documents in position_ids."""

    def training_step(self, batch, batch_idx):
        return super().training_step({**batch, "use_cache": False}, batch_idx)


def wrapped(wrapper, family):
    return wrapper(families.model(family, num_key_value_heads=2))


# Packing


def train_packed():
    cut = {"llm": Plan(layers=(0, 4)), "encoders": Plan(layers=(2, 2)), "schedule": "balanced", "microbatch_size": 1}
    for family, styles, strategy, rows in [
        ("llava", ["boundaries"], cut, 4),
        ("gemma3", [], PP2, 4),
        ("idefics3", ["mask"], PP2, 4),
        ("smolvlm", ["boundaries"], {}, 4),
        ("qwen2_5_vl", ["four axes", "boundaries"], PP2 | {"schedule": "phases"}, 4),
        ("qwen3_vl", ["three axes", "mask"], PP2, 3),
        ("qwen2_audio", ["boundaries"], PP2, 4),
        ("internvl", ["mask", "boundaries"], PP2, 4),
    ]:
        samples = rows_of(family)[: 2 * rows]
        build = partial(wrapped, Uncached, family)
        with notices() as lines:
            compare(build, samples, lambda part, styles=styles: packed(part, *styles), strategy, rows)
        assert not any("divided by rows" in line for line in lines), (family, lines)


def test_packed_rows_match_one_process(ranks):
    ranks(2).run(train_packed)


@pytest.mark.slow
def test_packed_rows_on_two_pipelines(ranks):
    ranks(4).run(packed_on_two_pipelines)


def packed_on_two_pipelines():
    for family in families.FAMILIES:
        styles = ["four axes"] * family.startswith("qwen")
        build = partial(wrapped, Uncached, family)
        compare(build, rows_of(family)[:8], lambda part, styles=styles: packed(part, *styles), PP2, 2)


def train_flattened():
    """One process packs both ranks' documents into one row, which agrees only if they are kept apart."""
    for family in ("llava", "qwen3_vl", "idefics3"):
        build = partial(wrapped, Uncached, family)
        compare(build, documents(family), families.flatten, {"llm": Plan(pp=2)}, accumulate_grad_batches=2)


def test_one_flattened_row_matches_one_process(ranks):
    ranks(2).run(train_flattened)


class PackedToy(toy.Toy):
    """Reads all rows as one sequence, as kernels for variable lengths do, and lets each token see its document."""

    def inputs(self, batch):
        hidden = super().inputs(batch)
        parts = hidden.flatten(0, -2).split(batch["cu_seqlens"].diff().tolist())
        return torch.cat([part.cumsum(dim=0) for part in parts]).view(-1, *hidden.shape[-2:])

    def loss(self, logits, batch):
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def toy_rows(samples):
    batch = toy.collate(samples)
    length = batch["input_ids"].shape[1]
    ends = {row * length + end for row, s in enumerate(samples) for end in (0, 2, len(s["input_ids"]), length)}
    return batch | {"cu_seqlens": torch.tensor(sorted(ends), dtype=torch.int32)}


def train_toy():
    compare(partial(PackedToy, depth=2), toy.mixed_samples(8), toy_rows, PP2 | {"layout": toy.LAYOUT}, 4)


def test_a_step_may_read_all_rows_as_one_sequence(ranks):
    ranks(2).run(train_toy)


def test_microbatches_are_what_the_collator_makes_of_their_rows():
    def call(rows):
        batch = packed(rows, "four axes", "mask", "boundaries")
        return {key: batch[key] for key in ("input_ids", "position_ids", "attention_mask", *BOUNDARIES[:2])}

    rows = rows_of("qwen2_5_vl")[:6]
    by_rows = divisions(Arguments((), call(rows)), None)[0]
    for start in (0, 2, 4):
        torch.testing.assert_close(by_rows.take(start, start + 2).kwargs, call(rows[start : start + 2]))


def test_what_all_rows_share_is_not_cut():
    shared = {"position_ids": torch.arange(6)[None], "attention_mask": torch.ones(1, 1, 6, 6)}
    taken = divisions(Arguments((torch.zeros(4, 6, 2),), shared), None)[0].take(2, 4)
    assert taken.args[0].shape == (2, 6, 2) and all(taken.kwargs[key] is shared[key] for key in shared)


def test_document_boundaries_do_not_keep_an_encoder_call_whole():
    batch = families.flatten(documents("qwen2_5_vl"))
    named = {key: batch[key] for key in ("pixel_values", "image_grid_thw", "seq_idx", *BOUNDARIES)}
    assert len(divisions(Arguments((), named), 12)[0].sizes) == 7


# Trimming


class Lengths(families.Wrapper):
    """Notes the tokens of each microbatch that this rank sends to the decoder."""

    def on_train_start(self):
        self.tokens, self.patch, send = [], pytest.MonkeyPatch(), Dispatch.send

        def noting(dispatch, bounds):
            self.tokens += [dispatch.shape.tokens(*ends) for ends in bounds if dispatch.shape.part == "llm"]
            return send(dispatch, bounds)

        self.patch.setattr(Dispatch, "send", noting)

    def on_train_end(self):
        self.flops = self.trainer.strategy._engine_run.training.outcome.flops
        self.patch.undo()


class EveryPosition(Lengths):
    """From the second batch on, its loss reads the logits of padding too."""

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        loss = output.loss + (output.logits.square().mean() if batch_idx else 0)
        self.log("loss", loss)
        return loss


def train_trimmed():
    for family in ("llava", "qwen2_5_vl", "qwen3_vl", "gemma3", "smolvlm", "qwen2_audio"):
        strategy = {"llm": Plan(tp=2) if family == "llava" else Plan(pp=2), "microbatch_size": 1}
        build = partial(wrapped, Lengths, family)
        with notices() as lines:
            run = compare(build, documents(family), families.collate, strategy, 4)
        assert_says(lines, ())
        lengths = [len(s["ids"]) for s in documents(family)[run.trainer.global_rank :: 2]]
        assert sorted(run.module.tokens) == sorted(lengths), family


def test_trimmed_microbatches_match_one_process(ranks):
    ranks(2).run(train_trimmed)


def measure(wrapper, schedule, batch_size=2):
    module, strategy = wrapper(families.model("llava")), {"llm": Plan(pp=2), "schedule": schedule, "microbatch_size": 1}
    trainer = make_trainer(strategy, callbacks=[MFU(1e9)], accumulate_grad_batches=4 // batch_size)
    trainer.fit(module, loader(documents("llava"), families.collate, batch_size))
    return module.tokens, module.flops


def measure_all():
    cases = [(Lengths, "auto"), (Lengths, "auto", 1), (Lengths, "optimus"), (EveryPosition, "auto")]
    return [measure(*case) for case in cases]


def test_only_auto_trims_and_the_counts_follow(ranks):
    results = ranks(2).run(measure_all)
    trimmed, unpadded, preset, later = results[0]
    assert trimmed[0] == unpadded[0] == [39, 5, 25, 4]
    assert preset[0] == [39, 39, 25, 25]
    assert later[0] == [39, 5, 25, 4, 25, 25]
    trimmed, unpadded, preset, _ = (sum(flops for _, flops in case) for case in zip(*results, strict=True))
    assert unpadded <= trimmed < preset


def test_only_padding_at_one_end_is_dropped():
    def kept(mask):
        call = Arguments((), {"inputs_embeds": torch.zeros(2, 9, 3), "attention_mask": mask})
        return divisions(call, None, trim=True)[0].take(1, 2).kwargs["inputs_embeds"].shape[1]

    mask = (torch.arange(9) < torch.tensor([[9], [5]])).long()
    assert [kept(one) for one in (mask, mask.roll(1, 1), mask.flip(1), block_mask(mask), None)] == [5, 9, 5, 9, 9]


class ReadsPadding(Llava):
    steps, says, start = 3, (UNTRIMMED,), 0

    def training_step(self, batch, batch_idx):
        output = self.model(**batch)
        return output.loss + (output.logits.square().mean() if batch_idx >= self.start else 1)


class ReadsPaddingLate(ReadsPadding):
    start = 2


class SupervisesPaddingLate(Llava):
    """Only one rank does, and only in its last batch."""

    by_targets, steps, says = True, 3, (UNTRIMMED,)

    def collate(self, numbers):
        batch = super().collate(numbers)
        return batch | {"labels": batch["labels"].masked_fill((batch["attention_mask"] == 0) & (numbers[0] == 20), 9)}


class Lora(Llava):
    by_targets = True

    def build(self):
        self.model.enable_input_require_grads()
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
        self.model = peft.get_peft_model(self.model, config)


@cases(ReadsPadding, ReadsPaddingLate, SupervisesPaddingLate, Lora)
def test_padding_is_trimmed_until_the_step_reads_it(ranks, case):
    ranks(2).run(check, case=case)
