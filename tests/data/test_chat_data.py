"""ChatDataModule's batches, outside a Trainer."""

import pickle
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile
from support import chats
from support.chats import END, FAMILIES, chat, mixed_rows, numbers

from optimus_lightning.data import load_audio, load_image
from optimus_lightning.data.batches import Order
from optimus_lightning.data.processors import load_processor
from optimus_lightning.data.rows import parse_row
from optimus_lightning.data.settings import Settings
from optimus_lightning.data.sizes import Sizer
from optimus_lightning.errors import OptimusError

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("ignore:Skipped")]


def data(rows, family="llava", **options):
    return chats.data(chats.folder(), family, rows, **options)


def epoch(module, number=0):
    loader = module.train_dataloader()
    loader.set_epoch(number)
    return [found for batch in loader for found in numbers(batch, module.processor)]


def answers(batch, processor):
    return sorted(processor.decode(labels[labels != -100]) for labels in batch["labels"])


def media(family, *indices):
    key, suffix = ("audios", "wav") if family == "qwen2_audio" else ("images", "png")
    return {key: [f"{index}.{suffix}" for index in indices]}


@pytest.mark.parametrize("family", FAMILIES)
def test_labels_are_exactly_the_assistants_turns_and_their_end_tokens(family):
    long = chat(
        "First?", "One", "Second?", "\nTwo é", "Third?", "", "Unanswered", system="Be brief.", **media(family, 1)
    )
    module = data([long, chat("Hi", "Yes")], family)
    (batch,) = module.train_dataloader()
    space = " " if family in ("idefics3", "llava") else ""  # Their generation prompts end before it.
    end = "<end_of_utterance>" if family == "idefics3" else END
    assert module.processor.tokenizer.pad_token == module.processor.tokenizer.eos_token
    assert answers(batch, module.processor) == [f"{space}One{end}{space}\nTwo é{end}{space}{end}", f"{space}Yes{end}"]
    supervised = batch["labels"] != -100
    assert torch.equal(batch["labels"][supervised], batch["input_ids"][supervised])
    assert batch["attention_mask"][supervised].all() and not batch["attention_mask"].all()


@pytest.mark.parametrize("family", FAMILIES)
def test_inputs_and_sizes_are_those_of_the_models_own_processor(family):
    row = chat("Which?", "This", **media(family, 1, 2, 4))
    module, sample = data([row], family), parse_row(row, chats.folder(), "row")
    (batch,), processor = module.train_dataloader(), module.processor
    inputs = {"images": [load_image(path) for path in sample.images]}
    if sample.audios:
        inputs = {"audio": [load_audio(path, chats.RATE) for path in sample.audios], "sampling_rate": chats.RATE}
    text = processor.apply_chat_template(sample.parts()).rstrip() + (END if family == "llava" else "")
    torch.testing.assert_close(
        {key: value for key, value in batch.items() if key != "labels"},
        dict(processor(text=text, return_tensors="pt", **inputs)),
        check_dtype=False,
    )

    with mock.patch.object(ImageFile.ImageFile, "load", side_effect=AssertionError("decoded")):
        size = pickle.loads(pickle.dumps(Sizer(processor, Settings())))(sample)
    assert size.tokens == batch["input_ids"].shape[1]
    tiles = batch["pixel_values"].shape[1] if family == "idefics3" else 3
    assert size.items == {"audio" if sample.audios else "vision": tiles}
    if family == "qwen2_5_vl":
        assert size.encoder_tokens("vision") == pytest.approx(len(batch["pixel_values"]))


def test_text_that_spells_a_special_token_stays_text():
    module = data([chat("a", "b")], "qwen2_5_vl")
    tokenizer, encode = module.processor.tokenizer, module._train.encode
    control = [token for token in tokenizer.get_added_vocab() if "box" not in token and "_ref_" not in token]
    pieces = st.sampled_from([*control, "<audio>", "${x}", "{{ 1 }}", "<", "|>", " ", "\n", "é"])
    texts = st.lists(pieces, max_size=5).map("".join)

    def special(question, answer):
        tokens = encode(
            parse_row(chat(f"<image>Q{question}.", f"A{answer}.", images=["0.png"]), chats.folder(), "")
        ).tokens
        assert tokenizer.decode(tokens["labels"][tokens["labels"] >= 0]) == f"A{answer}.{END}"
        assert f"Q{question}." in tokenizer.decode(tokens["input_ids"])
        return [token for token in tokens["input_ids"].tolist() if token in tokenizer.added_tokens_decoder]

    @settings(max_examples=40)
    @given(texts, texts)
    def check(question, answer):
        assert special(question, answer) == special("", "")

    check()
    text_only = data([chat("What is <image>?", "An <image> tag"), chat("Q", "A")])
    (batch,) = text_only.train_dataloader()
    assert text_only.processor.image_token_id not in batch["input_ids"]
    assert answers(batch, text_only.processor) == [f" A{END}", f" An <image> tag{END}"]


@pytest.mark.parametrize("family", FAMILIES)
def test_no_length_limit_misaligns_features(family):
    tag = "<audio>" if family == "qwen2_audio" else "<image>"
    rows = [chat(f"{tag}A?", "1.", f"{tag}B?", "2.", **media(family, 3, 0))]
    module = data(rows, family)
    (whole,), (first,) = (
        module.train_dataloader(),
        data([chat(f"{tag}A?", "1.", **media(family, 3))], family).train_dataloader(),
    )
    token = getattr(module.processor, f"{tag[1:-1]}_token_id")
    second_item = (whole["input_ids"][0] == token).nonzero().flatten()[int((first["input_ids"] == token).sum()) :]

    for limit in (second_item[0], second_item[1], second_item[-1] + 1):
        cut = data(rows, family, processor=module.processor, max_length=int(limit))
        chats.assert_same_batches(cut.train_dataloader(), [first])
        assert +cut.counts == {"samples": 1, "truncated": 1, "dropped_items": 1}
    before_any_answer = int((first["labels"][0] != -100).nonzero()[0])
    for options in ({"too_long": "skip", "max_length": int(second_item[1])}, {"max_length": before_any_answer}):
        skipping = data([*rows, chat("A", "7.")], family, processor=module.processor, **options)
        with pytest.warns(match="Data set 1, index 0: It is too long"):
            assert epoch(skipping) == [7]
        assert +skipping.counts == {"samples": 1, "too_long": 1}


def test_a_clip_that_outlasts_the_encoders_window_keeps_no_transcript():
    clip = {"array": torch.ones(2 * chats.RATE).numpy(), "sampling_rate": chats.RATE}
    rows = [{"audio": clip, "text": "1."}, chat("<audio>A?", "2.", "<audio>B?", "3.", audios=["0.wav", clip])]
    with pytest.warns(match="index 0: .* a clip that outlasts"):
        assert epoch(module := data(rows, "qwen2_audio")) == [2]
    assert +module.counts == {"samples": 1, "truncated": 1, "dropped_items": 1, "too_long": 1}
    assert module._lengths().startswith("2 of 2 measured rows (100.0%) are too long")


def test_bad_rows_stop_the_run_or_are_counted(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "half.jpg")
    (tmp_path / "half.jpg").write_bytes((tmp_path / "half.jpg").read_bytes()[:1500])
    (tmp_path / "empty.jpg").touch()
    bad = [chat("A?", "9.", images=[str(tmp_path / name)]) for name in ("half.jpg", "empty.jpg", "no.jpg")]
    bad += [{"messages": 3}, chat("A?", "9.", audios=["0.wav"])]
    processor = load_processor(chats.folder() / "qwen2_5_vl")
    for row in bad:
        path = chats.write_rows(tmp_path / "my.jsonl", [chat("A?", "1."), row])
        with pytest.raises(OptimusError, match=r"my\.jsonl, row 2.*bad_rows=skip"):
            epoch(data(path, processor=processor))
    path = chats.write_rows(tmp_path / "my.jsonl", [*bad, chat("A?", "1.")])
    module = data(path, processor=processor, bad_rows="skip", batch_size=2)
    assert epoch(module) == [1] and +module.counts == {"samples": 1, "bad": 5}
    with pytest.raises(OptimusError, match="None of the first 5 training samples is usable"):
        data(bad, processor=processor, bad_rows="skip")


def test_sources_are_mixed_by_weight_and_validation_rows_are_never_trained_on():
    rows = [[chat("A?", f"{number}.") for number in each] for each in (range(33), range(100, 111))]
    module = data(rows, weights=[1, 3], val_size=4)
    held = [found for batch in module.val_dataloader() for found in numbers(batch, module.processor)]
    assert sum(number >= 100 for number in held) == 1 and len(held) == 4
    epochs = [epoch(module, number) for number in range(3)]
    assert [sum(number >= 100 for number in each) for each in epochs] == [30] * 3
    uses = Counter(number for each in epochs for number in each)
    assert uses == {
        number: 9 if number >= 100 else 1 for number in (*range(33), *range(100, 111)) if number not in held
    }

    other = data(rows, val_size=0.1, seed=1)
    assert sorted(epoch(other)) == sorted(uses) and epoch(other) != epoch(other, 1)
    given = data(rows[0], val_path=rows[1], val_size=None)
    assert sorted(epoch(given)) == list(range(33)) and len(given.val_dataloader()) == 3


def test_a_datasets_object_gives_the_batches_of_its_rows():
    datasets = pytest.importorskip("datasets")
    rows = [{"image": str(chats.folder() / f"{index}.png"), "text": f"{index}."} for index in range(5)]
    table = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    chats.assert_same_batches(data(table).train_dataloader(), data(rows).train_dataloader())
    for source in (table.to_iterable_dataset(), datasets.DatasetDict(train=table)):
        with pytest.raises(OptimusError, match="one split of a `datasets` object that is not streamed"):
            data(source)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_documents_get_the_logits_that_they_get_alone(family):
    rows, limit = mixed_rows(family, 7), 330 if family == "idefics3" else 170
    model = transformers.AutoModelForMultimodalLM.from_pretrained(chats.folder() / family)
    found = []
    for packing in (False, True):
        (batch,) = data(rows, family, batch_size=7, packing=packing, max_length=limit).train_dataloader()
        logits = model(**batch).logits[:, :-1][batch["labels"][:, 1:] != -100]
        found.append(logits.detach().sort(dim=0).values)
    assert 1 < len(batch["input_ids"]) < 5 and batch["input_ids"].shape[1] <= limit
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("packing", [False, True])
def test_balancing_evens_out_a_step_and_keeps_its_samples(packing):
    rows, spreads, steps = mixed_rows("idefics3", 53), [], []
    for balance in (False, True):
        module = data(rows, "idefics3", batch_size=3, balance=balance, packing=packing, max_length=400)
        batches, sizer = module._train, module._sizer
        dealt = [[batches.deal(Order(0, index, rank, 4, 2)) for rank in range(4)] for index in (0, 2, 4)]
        assert batches.count(4) == 5 and all(len(batch) <= 3 for step in dealt for own in step for batch in own)
        steps.append([sorted(row for own in step for batch in own for row in batch) for step in dealt])
        loads = [[sum(sizer.cost(batches._size(r)) for b in own for r in b) for own in step] for step in dealt[:2]]
        spreads.append(sum(map(max, loads)) / sum(map(min, loads)))

        coming = batches[Order(0, 1, 3, 4, 2, foresees=True)].coming
        made = [batches[Order(0, index, 3, 4, 2)].batch["input_ids"].shape for index in (2, 3)]
        assert [(len(sizes), max(size.tokens for size in sizes)) for sizes in coming] == made
    assert steps[0] == steps[1] and sorted(row for step in steps[0] for row in step) == list(range(53))
    assert spreads[1] < 1.15 < 1.3 < spreads[0]


def test_balancing_keeps_a_row_that_a_step_draws_several_times():
    batches = data([mixed_rows("llava", 7), mixed_rows("llava", 1, 50)], weights=[1, 1], batch_size=2)._train
    dealt = [row for rank in range(2) for batch in batches.deal(Order(0, 0, rank, 2, 2)) for row in batch]
    assert sorted(dealt) == sorted(batches._rows(0)) and dealt.count(7) == 4


@pytest.mark.parametrize("family", ["idefics3", "qwen2_audio"])
def test_media_at_urls_are_dealt_without_being_fetched(family):
    rows = [chat("A?", f"{number}.", **media(family, number)) for number in range(4)]
    for row in rows[1:]:
        for key in row.keys() - {"messages"}:
            row[key] = [f"http://127.0.0.1:9/{name}" for name in row[key]]
    with mock.patch("optimus_lightning.data.locations.download", side_effect=OSError("503")) as download:
        batches = data(rows, family, allow_urls=True, batch_size=2)._train
        download.reset_mock()
        dealt = [row for rank in range(2) for row in batches.deal(Order(0, 0, rank, 2, 1))[0]]
    assert sorted(dealt) == [0, 1, 2, 3] and all(batches._size(row).items for row in dealt) and not download.called


def test_large_steps_are_balanced_in_teams_and_nothing_is_sized_up_front():
    class Million:
        read = 0

        def __len__(self):
            return 10**6

        def __getitem__(self, index):
            self.read += 1
            return chat("?" * (index % 50 + 1), f"{index}.")

    module = data(source := Million(), val_size=None, batch_size=2)
    assert source.read == 1 and len(module._held_out) == 256
    with mock.patch("optimus_lightning.data.batches._BALANCED", 16):
        dealt = [module._train.deal(Order(0, 0, 0, 31, 1))]
        assert source.read == 1 + 16
        dealt += [module._train.deal(Order(0, 0, rank, 31, 1)) for rank in range(1, 31)]
    assert sorted(row for (batch,) in dealt for row in batch) == sorted(module._train._rows(0)[:62])


def test_a_loaders_state_resumes_with_any_number_of_workers():
    rows = mixed_rows("llava", 11)
    loader = data(rows, batch_size=2).train_dataloader()
    loader.set_epoch(1)
    whole = list(loader)
    ahead = data(rows, batch_size=2, workers=2).train_dataloader()
    ahead.set_epoch(1)
    before, random_state = iter(ahead), torch.get_rng_state()
    first = [next(before), next(before)]
    resumed = data(rows, batch_size=2, workers=1).train_dataloader()
    resumed.load_state_dict(ahead.state_dict())
    chats.assert_same_batches([*first, *resumed], whole)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("family", "size", "tokens"), [("idefics3", 16, 4), ("idefics3", 8, 1), ("qwen2_5_vl", 8, 4)])
def test_image_size_limits_images_and_is_saved_with_the_processor(tmp_path, family, size, tokens):
    module = data([chat("A?", "1.", images=["4.png"])], family, image_size=size)
    module.processor.save_pretrained(tmp_path)
    shutil.copy(chats.folder() / family / "config.json", tmp_path)
    (batch,) = module.train_dataloader()
    assert (batch["input_ids"] == module.processor.image_token_id).sum() == tokens
    again = data([chat("A?", "1.", images=["4.png"])], processor=tmp_path, image_size=None)
    chats.assert_same_batches(again.train_dataloader(), [batch])
    with pytest.warns(match=f"limits images to {size} pixels a side, which image_size=24 does not raise"):
        load_processor(tmp_path, 24)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be an integer of at least 1"),
        ({"weights": [1, 2]}, "weights needs a number of at least 0 for each of 1 sources"),
        ({"weights": [0]}, "weights must not all be 0"),
        ({"too_long": "cut"}, "too_long takes 'truncate' or 'skip'"),
        ({"boxes": "norm"}, "boxes takes 'auto' or 'pixels' or 'keep'"),
        ({"video_fps": 0}, "video_fps must be a positive number"),
        ({"columns": {"image": "picture"}}, "columns maps each of your names to messages, prompt"),
        ({"packing": True, "max_length": None}, "packing needs a max_length"),
        ({"val_size": 2}, "val_size=2 leaves too few of the 2 rows"),
        ({"val_size": 1.5}, "val_size takes a number of rows or a share"),
        ({"val_path": [chat("a", "b")]}, "val_path or val_size, not both"),
        ({"max_length": 5}, "None of the first 2 training samples is usable.*Raise max_length"),
        ({"family": "idefics3", "image_size": 12}, "image_size must be a multiple of 8"),
        ({"family": "nowhere"}, "Cannot load the processor of .*nowhere"),
        ({"producers": [""]}, "address is host:port"),
        ({"producers": "host"}, "address is host:port"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(OptimusError, match=message):
        data([chat("A?", "1."), chat("B?", "2.")], **options)
