"""A damaged, foreign or newer checkpoint is refused by name, and nothing of it is loaded."""

import json
import os
import pickle
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from support.checkpoints import FIXTURES, SAMPLES, Warming, step_of, trainer_for
from support.checkpoints import saved as saved  # a fixture
from support.toy import collate
from support.training import loader


def refused(path, message, module=Warming):
    module = module(seed=1)
    before = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        trainer_for(max_epochs=2).fit(module, loader(SAMPLES, collate, 4), ckpt_path=path)
    assert all(value.is_meta or torch.equal(value, before[name]) for name, value in module.named_parameters())


def flip_a_value(file):
    """Inside the first tensor of an archive, where only a checksum can see it."""
    data = bytearray(file.read_bytes())
    start = data.index(b"/data/0")
    data[start + 7 + int.from_bytes(data[data.rindex(b"PK\x03\x04", 0, start) + 28 :][:2], "little")] ^= 1
    file.write_bytes(data)


def halve(file):
    os.truncate(file, file.stat().st_size // 2)


def from_the_future(file):
    file.write_text(json.dumps({"optimus_format": 99}))


def edited(**changes):
    return lambda file: file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DAMAGE = {
    "no manifest": ("manifest.json", Path.unlink, r"a\.ckpt: it has no manifest\.json"),
    "half a manifest": ("manifest.json", halve, r"manifest\.json: it is damaged"),
    "newer": ("manifest.json", from_the_future, r"a\.ckpt has checkpoint format 99"),
    "no format": ("manifest.json", edited(optimus_format=None), r"a\.ckpt: it is damaged.*is None instead of 3"),
    "shards elsewhere": ("manifest.json", edited(shards="../b"), r"manifest\.json: it is damaged.*'\.\./b' is not"),
    "no shard": ("*/__3_0.distcp", Path.unlink, r"__3_0\.distcp: it is missing"),
    "half a shard": ("*/__3_0.distcp", halve, r"__3_0\.distcp: it has \d+ bytes instead of"),
    "a bit of a shard": ("*/__3_0.distcp", flip_a_value, r"__3_0\.distcp: it is damaged \(the checksum of"),
    "a bit of the rest": ("*/trainer.pt", flip_a_value, r"trainer\.pt: it is damaged"),
}


@pytest.mark.parametrize(("pattern", "damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_checkpoint_is_refused_on_every_rank(ranks, saved, tmp_path, pattern, damage, message):
    path = shutil.copytree(saved, tmp_path / "a.ckpt")
    damage(*path.glob(pattern))
    ranks(2).run(refused, path=path, message=message)


def deeper(seed):
    return Warming(depth=5, seed=seed)


def test_other_checkpoints_that_are_refused(ranks, saved, tmp_path):
    path = tmp_path / "a.ckpt"
    ranks(2).run(refused, path=path, message=r"a\.ckpt: there is no such file")
    for damage in (halve, flip_a_value, lambda file: file.write_text("text")):
        damage(shutil.copy(FIXTURES / "format-1.ckpt", path))
        ranks(2).run(refused, path=path, message=r"a\.ckpt: it is damaged")
    torch.save(torch.load(FIXTURES / "format-1.ckpt", weights_only=True) | {"optimus_format": 99}, path)
    ranks(2).run(refused, path=path, message=r"a\.ckpt has checkpoint format 99")
    ranks(2).run(refused, path=saved, message=r"saved\.ckpt: it lacks layers\.4", module=deeper)


class Noting(Warming):
    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = Path("a class of its own")
        checkpoint["state_dict"]["old name"] = checkpoint["state_dict"].pop("norm.bias")

    def on_load_checkpoint(self, checkpoint):
        self.note = checkpoint["note"]
        checkpoint["state_dict"]["norm.bias"] = checkpoint["state_dict"].pop("old name")


def with_objects(path):
    data, first = loader(SAMPLES, collate, 4), trainer_for()
    first.fit(Noting(), data)
    first.save_checkpoint(path)
    refused(path, r"trainer\.pt: it holds a pathlib\S*Path.*weights_only=False", Noting)
    second = trainer_for()
    second.fit(module := Noting(seed=1), data, ckpt_path=path, weights_only=False)
    assert module.note == Path("a class of its own")
    torch.testing.assert_close(second.strategy.full_state_dict(), first.strategy.full_state_dict(), rtol=0, atol=0)


def test_hooks_may_rename_weights_and_objects_need_consent(ranks, tmp_path):
    ranks(2).run(with_objects, path=tmp_path / "a.ckpt")


def test_the_index_may_hold_no_other_objects(saved, tmp_path):
    path = shutil.copytree(saved, tmp_path / "a.ckpt")
    manifest, data = json.loads((path / "manifest.json").read_text()), pickle.dumps(Path("."))
    (path / manifest["shards"] / ".metadata").write_bytes(data)
    manifest["files"][".metadata"] = {"bytes": len(data), "crc32": zlib.crc32(data)}
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match=r"\.metadata: .*Path is no part of an index"):
        step_of(path, tmp_path)
