"""Parquet, Arrow, compressed and remote files, and the Hub, give the samples that JSON Lines does."""

import bz2
import functools
import gzip
import http.server
import lzma
import pickle
import socket
import threading
from unittest import mock

import datasets
import fsspec
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather, parquet
from test_manifests import GOOD, chat, lines, png, table, tar, write

from optimus_lightning.data import limits, load_image, read_manifest, text_files
from optimus_lightning.errors import OptimusError

pytestmark = pytest.mark.timeout(60)

COUNT = 300  # more than a batch of the cache
EXPECTED = [chat("<image>Q", f"é{number}") for number in range(COUNT)]


@functools.cache
def pictures():
    rows = [{"image": {"bytes": png((number % 256, 0, 0))}, "messages": each} for number, each in enumerate(EXPECTED)]
    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


def assert_pictures(samples):
    samples = pickle.loads(pickle.dumps(samples))
    assert [sample.messages for sample in samples] == EXPECTED
    assert [load_image(samples[index].images[0]).getpixel((0, 0))[0] for index in (0, 255, 299)] == [0, 255, 43]


def save_shards(path):
    (path / "data").mkdir(parents=True)
    for number in range(3):
        pictures().shard(3, number).to_parquet(path / "data" / f"train-0000{number}-of-00003.parquet")


SAVERS = {
    "parquet": lambda path: pictures().to_parquet(path, batch_size=100),
    "pandas": lambda path: pictures().to_pandas().assign(split=pd.Categorical(["a"] * COUNT)).to_parquet(path),
    "feather": lambda path: feather.write_feather(pictures().data.table, path),
    "save_to_disk": lambda path: pictures().save_to_disk(path, num_shards=2),
    "repository": save_shards,
}


@pytest.mark.parametrize("saver", SAVERS)
def test_tables_with_embedded_images(tmp_path, saver):
    SAVERS[saver](tmp_path / "set")
    assert_pictures(read_manifest(tmp_path / "set"))


def test_a_folder_with_several_splits_is_refused(tmp_path):
    for split in ("train", "test"):
        pictures().to_parquet(tmp_path / f"{split}-00000-of-00001.parquet")
    with pytest.raises(OptimusError, match="several files that may list samples: test-0"):
        read_manifest(tmp_path)


def test_class_labels_have_their_names_and_messages_may_be_text_or_columns(tmp_path):
    labelled = datasets.Dataset.from_dict({"image": ["a.png"], "label": [0]})
    labelled.cast_column("label", datasets.ClassLabel(names=["cat", "dog"])).to_parquet(tmp_path / "a")
    with pytest.raises(OptimusError, match=r"row 1: .* 'data.columns=\{label:answer\}'"):
        read_manifest(tmp_path / "a")
    assert read_manifest(tmp_path / "a", columns="{label:answer}")[0].messages == chat("<image>", "cat")
    for value in (str(chat("Q", "A")), {"from": ["human", "gpt"], "value": ["Q", "A"]}):
        parquet.write_table(pa.table({"conversations": [value]}), tmp_path / "b")
        assert read_manifest(tmp_path / "b")[0].messages == chat("Q", "A")


def test_a_hub_data_set_is_named_with_its_subset_and_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mock.patch("datasets.load_dataset", return_value=pictures()) as load:
        assert_pictures(read_manifest("owner/name"))
        read_manifest(["owner/name:en", "owner/name::test[:10]"], bad_rows="defer")
        calls = [(*call.args, call.kwargs["split"]) for call in load.call_args_list]
        assert calls == [
            ("owner/name", None, "train"),
            ("owner/name", "en", "train"),
            ("owner/name", None, "test[:10]"),
        ]
        load.side_effect = FileNotFoundError("It is not on the Hub")
        with pytest.raises(OptimusError, match=r"no file or folder owner/name, and the Hub's .* not on the Hub"):
            read_manifest("owner/name")
        (tmp_path / "owner").mkdir()
        with pytest.raises(OptimusError, match="owner/name cannot be read: No such file"):
            read_manifest("owner/name")


@pytest.mark.parametrize(
    "pack", [gzip.compress, bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", True)]
)
def test_compressed_files_are_unpacked_within_a_limit(tmp_path, monkeypatch, pack):
    shard = tar(("a.png", png("red")), ("a.txt", "A"))
    for content in (lines({"image": "a.png", "text": "A"}).encode(), table([("a.png", "A")]).encode("utf-16"), shard):
        (sample,) = read_manifest(write(tmp_path / "data", pack(content)))
        assert sample.messages == chat("<image>", "A") and sample.origin.startswith(f"{tmp_path}/data, row ")
    assert load_image(sample.images[0]).getpixel((0, 0)) == (255, 0, 0)
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 10**5)
    with pytest.raises(OptimusError, match="data cannot be read: It expands to more than the limit"):
        read_manifest(write(tmp_path / "data", pack(b"\n" * 2**22)))


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_parquet_file_expands_within_the_limit(tmp_path, monkeypatch, use_dictionary):
    monkeypatch.setattr(limits, "EXPANDED_BYTES", 10**5)
    rows = pa.table({"query": ["Q" * 10**4] * 999, "response": ["A"] * 999})
    parquet.write_table(
        rows, tmp_path / "data", compression="zstd", use_dictionary=use_dictionary, write_statistics=False
    )
    with pytest.raises(OptimusError, match="It expands to more than the limit"):
        read_manifest(tmp_path / "data")


def test_a_file_is_scanned_once_until_it_changes(tmp_path):
    path = write(tmp_path / "data", lines(GOOD))
    read_manifest(path)
    with mock.patch.object(text_files, "_lines", side_effect=AssertionError("scanned")):
        assert read_manifest(path)[0].messages == chat("Q", "A")
    assert read_manifest(write(path, lines(GOOD | {"response": "B"})))[0].messages == chat("Q", "B")


def test_a_shard_is_indexed_once_and_a_folder_again_when_it_gains_a_sample(tmp_path):
    path = write(tmp_path / "data", tar(("a.png", b"x"), ("a.txt", "A")))
    read_manifest(path)
    with mock.patch("tarfile.open", side_effect=AssertionError("scanned")):
        assert read_manifest(path)[0].messages == chat("<image>", "A")
    for count, name in enumerate("ab", 1):
        write(write(tmp_path / "set" / f"{name}.png", b"x").with_suffix(".txt"), name)
        assert len(read_manifest(tmp_path / "set")) == count


def test_fsspec_urls_may_be_patterns(tmp_path):
    save_shards(tmp_path)
    fsspec.filesystem("memory").put(f"{tmp_path}/data", "/shards", recursive=True)
    assert_pictures(read_manifest("memory://shards/train-*.parquet"))
    assert_pictures(read_manifest(f"file://{tmp_path}/data/train-0000{{0..2}}-of-00003.parquet"))


def test_a_web_servers_file_is_read_and_a_silent_server_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    write(
        tmp_path / "a.jsonl.gz", gzip.compress(lines(GOOD, {"image": "http://127.0.0.1/a.png", "text": "A"}).encode())
    )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        samples = read_manifest(f"http://127.0.0.1:{server.server_port}/a.jsonl.gz?token=secret", bad_rows="skip")
        server.shutdown()
    assert [sample.messages for sample in samples] == [chat("Q", "A")]
    assert "allow_urls=true" in samples.skipped[0] and "secret" not in samples.skipped[0]
    monkeypatch.setattr(limits, "DOWNLOAD_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(OptimusError, match="cannot be read"):
        read_manifest(f"http://127.0.0.1:{silent.getsockname()[1]}/a.jsonl")
