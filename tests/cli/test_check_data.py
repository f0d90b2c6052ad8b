"""`optimus check data.path=...`, with a tiny model's processor."""

import re
import sys

import pytest
from commands import run
from PIL import Image
from support import chats

from optimus_lightning.cli import check_data as command
from optimus_lightning.errors import OptimusError
from optimus_lightning.planner.mix import Mix
from optimus_lightning.report.spread import plot_spread

pytestmark = pytest.mark.timeout(100)


@pytest.fixture
def check(tmp_path, capsys):
    def checked(*sources, family="idefics3", **options):
        paths = [chats.write_rows(tmp_path / f"{number}.jsonl", rows) for number, rows in enumerate(sources)]
        defaults = {"path": paths, "processor": chats.folder() / family, "media_root": chats.folder(), "workers": 0}
        return command.check_data(defaults | options, tmp_path), capsys.readouterr().out

    return checked


def test_the_command_lists_bad_rows_as_plain_text_and_saves_its_files(tmp_path):
    (tmp_path / "half.png").write_bytes((chats.folder() / "4.png").read_bytes()[:3000])
    rows = [chats.chat("Q", "A", image=str(chats.folder() / f"{number % 5}.png")) for number in range(40)]
    rows[2] = chats.chat("Q", "A", image="[red]${oc.env:HOME}\x1b[2J.png")
    rows[20] = chats.chat("Q", "A", image="half.png")
    rows[38] = chats.chat("Q")
    path = chats.write_rows(tmp_path / "my [bold]${data}, é.jsonl", rows)
    keys = f"data.path={path}", f"model.name={chats.folder() / 'idefics3'}", "data.workers=0", "hydra.run.dir=out"
    output = run(sys.executable, "-m", "optimus_lightning.cli", "check", *keys, cwd=tmp_path, status=1)
    assert re.findall(re.escape(path) + r", row (\d+): ", output) == ["3", "21", "39"]
    assert f"{tmp_path}/[red]${{oc.env:HOME}}\\x1b[2J.png cannot be read" in output and "\x1b" not in output
    assert "40/40" in output and "Checked 40 rows: 37 good, 3 bad." in output
    assert Image.open(re.search("Plot: (.*)", output)[1]).format == "PNG"
    assert sum(size.weight for size in Mix.load(re.search("Mix: (.*)", output)[1]).samples) == 37


def test_overrides_that_the_data_check_does_not_read_are_refused(tmp_path):
    keys = "data.path=a.jsonl", "model.tune=full", "strategy.llm.pp=7"
    output = run(sys.executable, "-m", "optimus_lightning.cli", "check", *keys, cwd=tmp_path, status=1)
    assert "does not read strategy.llm.pp" in output and "Traceback" not in output


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("family", ["idefics3", "qwen2_audio"])
def test_the_mix_has_the_lengths_that_training_gets(check, tmp_path, family):
    rows = chats.mixed_rows(family, 12)
    passed, output = check(rows, family=family, max_length=60)
    data = chats.data(chats.folder(), family, rows, batch_size=1, max_length=60)
    lengths = sorted(batch["input_ids"].shape[1] for batch in data.train_dataloader() if (batch["labels"] >= 0).any())
    found = [size.tokens for size in Mix.load(tmp_path / "mix.json").samples for _ in range(round(size.weight))]
    assert passed and found == lengths
    assert f"{data.counts['truncated']} truncated, {data.counts['too_long']} left out" in output
    assert ("Clips per sample: 0 to 2" in output) == (family == "qwen2_audio")


def test_sources_count_by_weight_and_validation_rows_are_only_checked(check, tmp_path):
    held_out = chats.write_rows(tmp_path / "val.jsonl", [chats.chat("Q" * 99, "A"), {}])
    passed, output = check(
        [chats.chat("Q", "A")] * 3,
        [chats.chat("<image>", "A"), chats.chat("Q123456", "A", id=1)],
        weights=[1, 4],
        val_path=held_out,
    )
    assert [size.weight for size in Mix.load(tmp_path / "mix.json").samples] == [1, 4]
    assert not passed and f"{held_out}, row 2: " in output
    assert "1.jsonl has an <image> tag without its image in 1 of 2 rows" in output and "1.jsonl, row 1.\n" in output
    assert output.count("1.jsonl that are not trained on: id.") == 1


def test_a_sample_is_shown_with_its_trained_tokens_marked_and_its_media_counted(check):
    passed, output = check([chats.chat("Q", "A", "R", "B", image="0.png")], family="llava", last_turn_only=True)
    tokens = len("user: \nQ assistant: A user: R assistant: B") + 16 + 2  # with the image's, and two end tokens
    assert passed and f"0.jsonl, row 1 has 1 image and {tokens} tokens, of which the 3 in «» are trained:\n" in output
    assert f"  user: <image>*16\\nQ assistant: A{chats.END} user: R assistant:« B{chats.END}»\n" in output
    with pytest.raises(OptimusError, match="no row has any image"):
        check([chats.chat("<image>", "A")])


def test_workers_report_what_one_process_does(check):
    rows = [row if number % 9 else {} for number, row in enumerate(chats.mixed_rows("idefics3", 40))]
    passed, output = check(rows, workers=2)
    assert (passed, output) == check(rows) and "35 good, 5 bad" in output


def test_media_past_the_length_limit_are_decoded_too(check, tmp_path):
    (tmp_path / "half.png").write_bytes((chats.folder() / "4.png").read_bytes()[:3000])
    passed, output = check(
        [chats.chat("Q", "A", "R" * 99 + "<image>", "B", image=f"{tmp_path}/half.png")], max_length=50
    )
    assert not passed and "0.jsonl, row 1: The image" in output


def test_data_of_which_nothing_fits_fails(check):
    passed, output = check([chats.chat("Q", "A" * 99)], max_length=50, too_long="skip")
    assert not passed and "No sample is left to train on" in output


def test_rows_are_checked_where_the_default_model_is_out_of_reach(check, tmp_path, monkeypatch):
    monkeypatch.setattr(command, "PRETRAINED", str(tmp_path / "gone"))
    passed, output = check([chats.chat("Q", "A", image="0.png")], processor=None)
    assert passed and "no mix is saved" in output and "Characters per sample: 9 to 9" in output
    assert not (tmp_path / "mix.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": None}, "data.path=FILE"),
        ({"processor": "/no/such/model"}, "Cannot load the processor"),
        ({"max_lenght": 9}, "max_lenght"),
        ({"workers": -1}, "workers must be"),
        ({"too_long": "cut"}, "too_long takes"),
        ({"packing": "maybe"}, "packing takes"),
        ({"bad_rows": "x"}, "bad_rows takes"),
        ({"weights": [1, 2]}, "weights needs"),
    ],
)
def test_bad_options_are_refused(check, options, message):
    with pytest.raises(OptimusError, match=message):
        check([chats.chat("Q", "A")], **options)


def test_the_plot_counts_every_sample_and_shows_the_rare_ones(tmp_path):
    lengths, images = plot_spread(tmp_path / "a.png", {"tokens": {9: 999, 4000: 1}, "images": {1: 1000}}, 2048).axes
    assert [[bar.get_height() for bar in axes.patches if bar.get_height()] for axes in (lengths, images)] == [
        [999, 1],
        [1000],
    ]
    assert (lengths.get_yscale(), images.get_yscale()) == ("log", "linear")
    assert lengths.get_legend().get_texts()[0].get_text() == "max_length=2048"
