"""Rows with several documents, and the trimming of padding."""

import random
from functools import partial

import peft
import pytest
import torch
import torchmetrics
import transformers
from support import families, toy
from support.training import compare, loader, make_trainer
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask

from optimus_lightning import MFU, Plan
from optimus_lightning.model.anatomy import Anatomy
from optimus_lightning.model.families import recognise
from optimus_lightning.model.items import Call
from optimus_lightning.model.patching import patched
from optimus_lightning.model.seeding import Seeder
from optimus_lightning.model.standins import StandIns
from optimus_lightning.runtime.window import Batching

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


def load(module, batch, size=2, layout=None):
    anatomy = Anatomy(module, recognise(module, layout)[1])
    return Batching(size, "tokens", None, True).load(batch, (0,), anatomy, None)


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
        compare(build, samples, lambda part, styles=styles: packed(part, *styles), strategy, rows)


def test_packed_rows_match_one_process(ranks):
    ranks(2).run(train_packed)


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


def test_a_layout_gets_the_boundaries_of_its_own_rows(ranks):
    ranks(2).run(train_toy)


def test_microbatches_are_what_the_collator_makes_of_their_rows():
    rows = rows_of("qwen2_5_vl")[:4]
    module = families.Wrapper(families.model("qwen2_5_vl"))
    styles = ("four axes", "mask", "boundaries")
    for index, loaded in enumerate(load(module, packed(rows, *styles))):
        expected = packed(rows[2 * index : 2 * index + 2], *styles)
        for key, value in without(expected, "seq_idx", "max_length_q", "max_length_k").items():
            assert loaded.data[key].dtype == value.dtype and torch.equal(loaded.data[key], value), key


def test_other_ways_to_pack():
    module, batch = toy.Toy(depth=1), toy.collate([toy.sample(n, images=n % 2, text=6 - n) for n in range(4)])
    length, split = batch["input_ids"].shape[1], partial(load, module, layout=toy.LAYOUT)
    shared = {"position_ids": torch.arange(length)[None], "attention_mask": torch.ones(1, 1, length, length)}
    assert all(mb.data[key] is shared[key] for mb in split(batch | shared) for key in shared)
    axes = torch.arange(3 * 4 * length).view(3, 4, length)
    assert torch.equal(split(batch | {"position_ids": axes})[1].data["position_ids"], axes[:, 2:])
    unpadded = {"attention_mask": batch["input_ids"] != toy.PAD, "cu_seq_lens_q": torch.tensor([0, 6, 9, 13, 17, 22])}
    assert [mb.data["cu_seq_lens_q"].tolist() for mb in split(batch | unpadded)] == [[0, 6, 9, 13], [0, 4, 9]]
    assert len(split(batch | {key: batch[key].flatten() for key in ("input_ids", "labels")})) == 1
    # The loader's batch_size counts documents, so the default size follows from the rows.
    anatomy = Anatomy(module, toy.LAYOUT)
    assert len(Batching(None, "tokens", None, True).load(batch | shared, (), anatomy, 16)) == 4


def test_document_boundaries_do_not_keep_an_encoder_call_whole():
    module, batch = families.Wrapper(families.model("qwen2_5_vl")), families.flatten(documents("qwen2_5_vl"))
    named = {key: batch[key] for key in ("pixel_values", "image_grid_thw", "seq_idx", *BOUNDARIES)}
    assert len(recognise(module, None)[1].encoders["vision"].items.sizes(Call((), named), batch)) == 7


def test_what_cannot_be_split_is_refused():
    batch = toy.collate([toy.sample(n, images=1, text=2) for n in range(4)])
    blocks = torch.zeros(4, 1, 1, 1, dtype=torch.int32)
    for changes, pattern in [
        ({"cu_seq_lens_q": torch.tensor([0, 3, 9, 16])}, r"cu_seq_lens_q.*\[0, 4, 8, 12, 16\].*end of each row"),
        ({"position_ids": torch.zeros(4, 4, 4)}, r"first two axes.*Layout\(split=\)"),
        ({"image_counts": torch.tensor([1, 0, 1, 1, 1])}, "5 entries for 4 rows.*each row"),
        ({"attention_mask": BlockMask.from_kv_blocks(blocks[..., 0] + 1, blocks)}, "BlockMask"),
    ]:
        with pytest.raises(ValueError, match=pattern):
            load(toy.Toy(depth=1), batch | changes, layout=toy.LAYOUT)
    module, rows = families.Wrapper(families.model("llava")), rows_of("llava")[:4]
    module.model.config.text_config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match=r"flash_attention_2 keeps.*one row.*Add cu_seq_lens_q"):
        load(module, packed(rows), size=1)
    assert len(load(module, packed(rows, "boundaries"), size=1)) == 4


# Trimming


class Lengths(families.Wrapper):
    """Notes the tokens that the schedule counts for each microbatch of this rank."""

    def on_train_start(self):
        self.tokens, prepare = [], self.trainer.strategy._engine._intake._prepare

        def noting(*args):
            shared, calls = prepare(*args)
            self.tokens.append(shared.size.tokens)
            return shared, calls

        self.trainer.strategy._engine._intake._prepare = noting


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
        run = compare(build, documents(family), families.collate, strategy, 4)
        assert run.module.tokens == [len(s["ids"]) for s in documents(family)[run.trainer.global_rank :: 2]], family


def test_trimmed_microbatches_match_one_process(ranks):
    ranks(2).run(train_trimmed)


def measure(wrapper, schedule, batch_size=2):
    module, strategy = wrapper(families.model("llava")), {"llm": Plan(pp=2), "schedule": schedule, "microbatch_size": 1}
    trainer = make_trainer(strategy, callbacks=[MFU(1e9)], accumulate_grad_batches=4 // batch_size)
    trainer.fit(module, loader(documents("llava"), families.collate, batch_size))
    return module.tokens, trainer.strategy._outcome.flops


def measure_all():
    cases = [(Lengths, "auto"), (Lengths, "auto", 1), (Lengths, "optimus"), (EveryPosition, "auto")]
    return [measure(*case) for case in cases]


def test_only_auto_trims_and_the_counts_follow(ranks):
    results = ranks(2).run(measure_all)
    trimmed, unpadded, preset, later = results[0]
    assert trimmed[0] == unpadded[0] == [39, 5, 25, 4]
    assert preset[0] == [39, 39, 25, 25]
    assert later[0] == [39, 5, 25, 25]
    trimmed, unpadded, preset, _ = (sum(flops for _, flops in case) for case in zip(*results, strict=True))
    assert trimmed == unpadded < preset


def kept(module, step=None, **changes):
    """The columns that the second row keeps, which has 5 tokens of 39."""
    batch = families.collate(documents("llava", (2, 0, 0))[::2])
    batch |= {key: change(batch) for key, change in changes.items()}
    cpu, batching = torch.device("cpu"), Batching(1, "tokens", None, True)
    stand_ins = StandIns(Anatomy(module, recognise(module, None)[1]), cpu)

    def loss(batch, arguments, microbatch):
        return step(module, batch) if step else module.model(**batch).loss

    window = batching.trim(batching.load(batch, (), stand_ins.anatomy, None), loss, stand_ins, Seeder(cpu))
    return window[1].data["input_ids"].shape[1]


def test_only_columns_of_unsupervised_right_padding_are_dropped():
    module = families.Wrapper(families.model("llava"))
    assert kept(module) == kept(module, position_ids=lambda batch: torch.arange(39)[None]) == 5
    assert kept(module, labels=lambda batch: batch["labels"].index_fill(1, torch.tensor(7), 9)) == 8
    assert kept(module, shift_labels=lambda batch: batch["labels"].index_fill(1, torch.tensor(6), 9)) == 7
    assert kept(module, attention_mask=lambda batch: batch["attention_mask"].roll(1, 1)) == 39
    assert kept(module, attention_mask=lambda batch: block_mask(batch["attention_mask"])) == 39
    assert kept(module, extra=lambda batch: batch["labels"]) == 39

    def pop_extra(module, batch):
        return batch.pop("extra").view(39).mean() * module.model(**batch).loss

    assert kept(module, pop_extra, extra=lambda batch: torch.ones(2, 39)) == 5


def test_a_step_that_could_notice_is_not_trimmed():
    module = families.Wrapper(families.model("llava"))
    module.losses, module.metric = {"train": []}, torchmetrics.MeanMetric()

    def unaware(module, batch):
        batch = {key: value.to(module.model.device) for key, value in batch.items()}
        ids = batch.pop("input_ids")
        module.rows = len(ids) + ids.shape[0] + ids.size(0)
        module.losses["train"].append(module.model(ids, **batch, use_cache=False)["loss"])
        return module.losses["train"][-1] / 2

    assert kept(module, unaware) == 5
    assert module.losses == {"train": []} and not hasattr(module, "rows")
    for step in [
        lambda module, batch: module.model(**batch).logits.mean(),
        lambda module, batch: module.model(**batch)[1].mean(),
        lambda module, batch: module.model(**batch).loss / batch["labels"].shape[1],
        lambda module, batch: module.model(**batch).loss / batch["labels"].numel(),
        lambda module, batch: module.model(**batch | {"labels": batch["input_ids"]}).loss,
        lambda module, batch: module.model(**without(batch, "attention_mask")).loss,
        lambda module, batch: module.model(**batch, position_ids=torch.arange(39)[None]).loss,
        lambda module, batch: module.model(**batch, logits_to_keep=8).loss,
        lambda module, batch: (output := module.model(**batch))[int(output.loss > 9)],
        lambda module, batch: module.model(**batch)[int(random.random() < 1e-9)],
        lambda module, batch: (module.metric(batch["attention_mask"]), module.model(**batch).loss)[1],
    ]:
        with patched((module.metric, name, lambda *args: None) for name in ("update", "forward")):  # as in a replay
            assert kept(module, step) == 39


def test_a_model_that_could_notice_is_not_trimmed():
    def llava(change=None, **text):
        module = families.Wrapper(families.model("llava", **text).train())
        if change:
            change(module.model)
        return module

    def lora(dropout):
        model = llava(lambda model: model.enable_input_require_grads()).model
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], lora_dropout=dropout, task_type="CAUSAL_LM")
        return families.Wrapper(peft.get_peft_model(model, config).train())

    assert kept(lora(0.0)) == 5
    experts = families.config("llava")
    experts.text_config = transformers.MixtralConfig(**without(experts.text_config.to_dict(), "model_type"))
    for module in [
        lora(0.1),
        llava(attention_dropout=0.1),
        llava(rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}),
        llava(is_causal=False),
        llava(lambda model: model.model.language_model.layers[1].compile(backend="eager")),
        llava(lambda model: model.lm_head.register_forward_hook(lambda *args: None)),
        llava(lambda model: setattr(model, "loss_function", lambda logits, **_: logits.mean())),
        llava(lambda model: setattr(model.model.language_model, "norm", nn.InstanceNorm1d(24))),
        families.Wrapper(transformers.LlavaForConditionalGeneration(experts)),
        families.Wrapper(families.model("paligemma")),
    ]:
        assert kept(module) == 39
