"""Keeps a file's rows in a cached Arrow table, so that each is read alone, and the ranks share one scan."""

import bz2
import gzip
import hashlib
import json
import lzma
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import aiohttp
import fsspec
import pyarrow as pa
from filelock import FileLock
from huggingface_hub import cached_assets_path, constants
from pyarrow import parquet

from optimus_lightning.data import limits
from optimus_lightning.data.locations import open_file

Texts = Iterator[tuple[Any, str]]  # what each row is called after "row", and its text
_TEXT = pa.struct({"label": pa.string(), "text": pa.large_string()})
_BATCH, _BATCH_BYTES = 256, 2**25  # the most rows, and about the most bytes of a Parquet file's
_VERSION = 3  # Raise it when a reader finds other rows than before.
_STAMPS = ("size", "mtime", "created", "updated", "ETag", "etag", "LastModified", "Last-Modified", "blob_id")
_UNPACKERS: dict[bytes, Callable[[str], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_UNPACKERS[rb"\x28\xb5\x2f\xfd"] = partial(pa.input_stream, compression="zstd")


def stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _cached(key: Any, write: Callable[[str], None]) -> Path:
    """The cache's file for ``key``. One process writes it, while the others wait."""
    folder = cached_assets_path("optimus-lightning", assets_dir=constants.HF_ASSETS_CACHE)
    path = folder / hashlib.sha256(repr((_VERSION, key)).encode()).hexdigest()
    unfinished = path.with_suffix(f".{os.urandom(8).hex()}")
    with FileLock(path.with_suffix(".lock")):
        try:
            if not path.exists():
                write(str(unfinished))
                unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    return path


def remote_files(url: str) -> Iterator[tuple[str, Path]]:
    """The name and a cached copy of each file that an fsspec URL stands for."""
    patience = aiohttp.ClientTimeout(sock_connect=limits.DOWNLOAD_SECONDS, sock_read=limits.DOWNLOAD_SECONDS)
    options = {"client_kwargs": {"timeout": patience, "trust_env": True}} if url.startswith("http") else {}
    system, pattern = fsspec.url_to_fs(url, **options)
    if not (names := sorted(system.glob(pattern)) if "*" in pattern else list(filter(system.isfile, [pattern]))):
        raise OSError("No such file can be reached. Check the URL and your access, and name a folder's files by *")
    for name in names:
        key = url, name, list(map(system.info(name).get, _STAMPS))
        yield system.unstrip_protocol(name).partition("?")[0], _cached(key, partial(system.get_file, name))


def unpacked(path: Path) -> tuple[Path, tuple[Any, ...], bytes]:
    """The file or, if it is compressed, a plain copy in the cache. With it come its key there, and its first bytes."""
    with open_file(path) as file:
        head = file.read(2**16)
    key = path, stamp(path), path.stat().st_ctime_ns, hashlib.sha256(head).digest()
    if (unpack := next((each for start, each in _UNPACKERS.items() if re.match(start, head)), None)) is None:
        return path, key, head

    def write(target: str) -> None:
        with unpack(str(path)) as source, open(target, "wb") as copy:
            while copy.write(source.read(2**22)):
                _check_expansion(copy.tell(), path)

    with (plain := _cached(key, write)).open("rb") as file:
        return plain, key, file.read(2**16)


def _check_expansion(expanded: int, path: Path) -> None:
    if expanded > (limit := max(limits.EXPANDED_BYTES, limits.EXPANSION * path.stat().st_size)):
        raise ValueError(f"It expands to more than the limit of {limit:,} bytes. Save it uncompressed, or in parts.")


class Table:
    """A file's rows in the cache. ``batches`` are read only if ``key`` is new. It holds no open file.

    With ``parse``, they come from ``text_batches``, and a row's text is parsed when it is read.
    """

    def __init__(self, name: str, key: Any, batches: Iterator[pa.RecordBatch], parse: Any = None) -> None:
        def write(target: str) -> None:
            first, starts = next(batches, pa.record_batch([])), [0]
            with pa.ipc.new_file(target, first.schema) as writer:
                for batch in chain([first], batches):
                    writer.write(batch)
                    starts.append(starts[-1] + len(batch))
            Path(target).with_suffix(".json").write_text(json.dumps(starts))

        self.name, self._parse, self._path = name, parse, _cached(("table", key), write)
        self._starts: list[int] = json.loads(self._path.with_suffix(".json").read_text())

    def __len__(self) -> int:
        return self._starts[-1]

    def origin(self, index: int) -> str:
        return f"{self.name}, row {self._stored(index)['label'] if self._parse else index + 1}"

    def read(self, index: int) -> Any:
        return self._parse(self._stored(index)["text"]) if self._parse else self._stored(index)

    def _stored(self, index: int) -> dict[str, Any]:
        number = bisect_right(self._starts, index) - 1
        return plain_row(_mapped(self._path).get_batch(number), index - self._starts[number])


@lru_cache(maxsize=64)
def _mapped(path: Path) -> pa.RecordBatchFileReader:
    return pa.ipc.open_file(pa.memory_map(str(path)), options=pa.ipc.IpcReadOptions(use_threads=False))


def plain_row(batch: pa.RecordBatch | pa.Table, index: int) -> dict[str, Any]:
    """A row as Python's values. A class label of ``datasets`` becomes its name."""
    row = {name: _plain(column[index]) for name, column in zip(batch.schema.names, batch.columns, strict=True)}
    classes = _class_names((batch.schema.metadata or {}).get(b"huggingface", b"{}"))
    return row | {name: names.get(row[name]) for name, names in classes.items() if name in row}


@lru_cache(maxsize=64)
def _class_names(metadata: bytes) -> dict[str, dict[int, str]]:
    features = json.loads(metadata).get("info", {}).get("features", {}).items()
    labels = {name: each for name, each in features if isinstance(each, dict) and each.get("_type") == "ClassLabel"}
    return {name: dict(enumerate(each["names"])) for name, each in labels.items()}


def _plain(value: pa.Scalar) -> Any:
    """Bytes stay on disk until they are decoded. A struct has the fields of all rows, so its nulls are left out."""
    if not value.is_valid:
        return None
    if isinstance(value, pa.StructScalar):
        return {name: _plain(each) for name, each in value.items() if each.is_valid}
    if isinstance(value, pa.MapScalar):
        return dict(value.as_py())
    if isinstance(value, pa.ListScalar) and not pa.types.is_primitive(value.type.value_type):
        return [_plain(each) for each in value.values]
    if isinstance(value, pa.BinaryScalar) and not isinstance(value, pa.StringScalar):
        return value.as_buffer()
    return json.loads(value.as_py()) if isinstance(value.type, pa.JsonType) else value.as_py()


def text_batches(texts: Texts) -> Iterator[pa.RecordBatch]:
    while batch := [(str(label), text) for label, text in islice(texts, _BATCH)]:
        yield pa.RecordBatch.from_struct_array(pa.array(batch, _TEXT))


def arrow_batches(path: Path, head: bytes) -> Iterator[pa.RecordBatch]:
    """The rows of a Parquet file, an Arrow file or an Arrow stream."""
    with pa.OSFile(str(path)) as file:
        if head.startswith(b"PAR1"):
            reader = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            size = sum(reader.metadata.row_group(number).total_byte_size for number in range(reader.num_row_groups))
            _check_expansion(size, path)
            rows = min(_BATCH, _BATCH_BYTES * reader.metadata.num_rows // max(size, 1) + 1)
            batches = reader.iter_batches(rows, use_threads=False)
        elif head.startswith(b"ARROW1"):
            batches = map((reader := pa.ipc.open_file(file)).get_batch, range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        total = 0
        for batch in batches:
            batch.validate(full=True)
            # Categories may differ between batches, which one Arrow file cannot hold.
            columns = [
                each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in batch.columns
            ]
            _check_expansion(total := total + sum(each.nbytes for each in columns), path)
            yield pa.record_batch(columns, batch.schema.names, metadata=batch.schema.metadata)
