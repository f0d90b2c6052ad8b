"""Models that are built on the meta device, and read their own weights."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import save_file
from support import families, toy
from support.training import assert_close, loader, make_trainer, one_process, staying_cut, windows

from optimus_lightning import Layout, Plan
from optimus_lightning.model.pretrained import StoredTensors


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["multi_modal_projector"])
    return peft.get_peft_model(model, config)


class Late(families.Wrapper):
    def __init__(self, folder, wrap=None, kind=transformers.AutoModelForImageTextToText):
        super().__init__(None)
        self.folder, self.wrap, self.kind = folder, wrap, kind

    def configure_model(self):
        if self.model is None:
            with torch.device("meta"):
                model = self.kind.from_config(transformers.AutoConfig.from_pretrained(self.folder))
                self.model = self.wrap(model) if self.wrap else model

    def validation_step(self, batch, batch_idx):
        self.log("held_out", self.model(**batch).loss, batch_size=1)


def assert_trained_like(trainer, reference, batches):
    expected = one_process(reference, batches).module.state_dict()
    for name, value in trainer.strategy.full_state_dict().items():
        assert_close(value, expected[name], 2e-4, name)


def train_family(family, folder, pp):
    module, samples, keys = Late(folder), families.mixed_samples(family, 16), []
    trainer = staying_cut(make_trainer({"llm": Plan(pp=pp), "weights": folder, "evaluation": "pipelined"}))
    read = StoredTensors.read
    with mock.patch.object(StoredTensors, "read", lambda self, key: keys.append(key) or read(self, key)):
        trainer.validate(module, loader(samples, families.collate, 4), verbose=False)
        trainer.fit(module, loader(samples, families.collate, 2))
    assert len(keys) == sum(not parameter.is_meta for parameter in module.parameters())
    assert_trained_like(trainer, families.Wrapper(families.model(family)), map(families.collate, windows(samples, 2)))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_each_rank_reads_only_its_own_tensors(ranks, family, tmp_path):
    families.model(family).save_pretrained(tmp_path, max_shard_size="20KB")
    ranks(4).run(train_family, family=family, folder=tmp_path, pp=4 if family in ("llava", "gemma3") else 2)


def train_lora(folder):
    """New adapters start at zero, so the first loss is the saved model's."""
    module, batch = Late(folder, with_lora), families.collate(families.mixed_samples("llava", 4))
    trainer = make_trainer({"llm": Plan(pp=2), "weights": {"model": folder}})
    trainer.fit(module, iter([batch]))
    assert float(trainer.callback_metrics["loss"]) == pytest.approx(families.model("llava")(**batch).loss.item(), 1e-4)
    return {name: p.tolist() for name, p in module.named_parameters() if "lora_" in name and not p.is_meta}


def test_lora_starts_on_the_meta_device(ranks, tmp_path):
    families.model("llava").save_pretrained(tmp_path)
    held = ranks(4).run(train_lora, folder=tmp_path)
    assert held[:2] == held[2:] and all(0 < torch.tensor(value).abs().max() < 1 for value in list(held[0].values())[:2])


def experts():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(num_hidden_layers=2, vocab_size=40, **shape))


def train_experts(folder):
    samples = [families.sample("llava", n, images=0) for n in range(4)]
    trainer = make_trainer({"layout": Layout(layers="model.model.layers"), "weights": str(folder)}, limit_val_batches=0)
    trainer.fit(Late(folder, kind=transformers.AutoModelForCausalLM), loader(samples, families.collate, 2))
    assert_trained_like(trainer, families.Wrapper(experts()), [families.collate(samples)])


def test_experts_are_fused_as_they_load(ranks, tmp_path):
    experts().save_pretrained(tmp_path)
    assert any(".experts.7." in key for key in StoredTensors(tmp_path).files)
    ranks(2).run(train_experts, folder=tmp_path)


def train_toy(source, buffer=False):
    with torch.device("meta"):
        module = toy.Toy(tied=True)
        if buffer:
            module.norm.register_buffer("table", torch.ones(2), persistent=False)
    samples = toy.mixed_samples(2 * dist.get_world_size())
    trainer = make_trainer({"layout": toy.LAYOUT, "weights": source})
    trainer.fit(module, loader(samples, toy.collate, 2))
    assert_trained_like(trainer, toy.Toy(tied=True), [toy.collate(samples)])


def save_toy(folder, **changes):
    state = toy.Toy(tied=True).state_dict() | {"head.weight": None} | changes
    save_file({name: value for name, value in state.items() if value is not None}, folder / "toy.safetensors")
    return folder / "toy.safetensors"


def test_a_plain_module_reads_its_own_names(ranks, tmp_path):
    ranks(2).run(train_toy, source=save_toy(tmp_path))
    ranks(2).run(train_toy, source=tmp_path)


def refused(pattern, **arguments):
    with pytest.raises(ValueError, match=pattern):
        train_toy(**arguments)


@pytest.mark.parametrize(
    ("damage", "pattern"),
    [
        ("empty", "holds no .safetensors file"),
        ("cut", r"toy\.safetensors is damaged"),
        ("missing", r"no tensor for layers\.7\.out\.bias"),
        ("shape", r"layers\.7\.out\.bias with shape \(3,\)"),
        ("index", "is not a safetensors index"),
        ("shard", r"lacks gone\.safetensors"),
        ("buffer", r"buffer norm\.table"),
    ],
)
def test_bad_weights_are_refused_on_every_rank(ranks, damage, pattern, tmp_path):
    changes = {"missing": {"layers.7.out.bias": None}, "shape": {"layers.7.out.bias": torch.ones(3)}}
    path = save_toy(tmp_path, **changes.get(damage, {}))
    files = StoredTensors(path).files | {"norm.bias": "gone.safetensors"}
    if damage == "empty":
        path.unlink()
    elif damage == "cut":
        path.write_bytes(path.read_bytes()[:-10])
    elif damage in ("index", "shard"):
        (tmp_path / "model.safetensors.index.json").write_text(
            json.dumps({"weight_map": files} if damage == "shard" else [])
        )
    ranks(2).run(refused, pattern=pattern, source=tmp_path, buffer=damage == "buffer")


@pytest.fixture
def two_shards(tmp_path):
    for name, value in (("a", 1.0), ("b", 2.0)):
        save_file({name: torch.tensor(value)}, tmp_path / f"{name}.safetensors")
    return tmp_path / "model.safetensors.index.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_is_read_through_its_folder_or_by_name(two_shards, encoding):
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    two_shards.write_text(json.dumps(index, indent=2), encoding, newline="\r\n")
    for source in (two_shards, two_shards.parent):
        assert [StoredTensors(source).read(key).item() for key in "ab"] == [1, 2]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("a.safetensors", r"Cannot read b from a\.safetensors"),
        (None, r"index\.json puts b in None"),
        ("../b.safetensors", "not the name of a file in its folder"),
    ],
)
def test_an_index_that_names_the_wrong_file_is_refused(two_shards, name, pattern):
    two_shards.write_text(json.dumps({"weight_map": {"a": "a.safetensors", "b": name}}))
    with pytest.raises(ValueError, match=pattern):
        StoredTensors(two_shards.parent).read("b")


def test_a_tensor_in_two_files_needs_an_index(two_shards):
    save_file({"b": torch.tensor(3.0)}, two_shards.with_name("old.safetensors"))
    with pytest.raises(ValueError, match=r"b in both b\.safetensors and old\.safetensors"):
        StoredTensors(two_shards.parent)
