"""Time how long manifests of 100,000 and 1,000,000 rows take to open, and measure the memory that it takes.

    python recipes/large_manifest.py [jsonl parquet json csv]

Each file is opened for the first time, in a fresh process. It needs Linux, and about 600 MB of temporary files. The
exit status is 1 if a million rows take over 10 s, over 200 MB beyond the imports, or over 11 times what a tenth does.
"""

import csv
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

COUNTS = (100_000, 1_000_000)
ANSWER = "A café by the sea, with {} tables, a striped awning and a dog that sleeps in the shade by the door."


def conversations(count: int) -> Iterator[dict[str, Any]]:
    for n in range(count):
        turns = [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": ANSWER.format(n)}]
        yield {"id": n, "image": f"images/{n:08}.jpg", "conversations": turns}


def write(path: Path, count: int) -> None:
    rows = conversations(count)
    if path.suffix == ".parquet":
        parts = [pa.Table.from_pylist(part) for part in iter(lambda: list(islice(rows, 10_000)), [])]
        return parquet.write_table(pa.concat_tables(parts), path)
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(("id", "file_name", "text"))
            csv.writer(file).writerows((n, f"images/{n:08}.jpg", ANSWER.format(n)) for n in range(count))
            return
        for n, row in enumerate(json.dumps(each, ensure_ascii=False) for each in rows):
            file.write(f"{row}\n" if path.suffix == ".jsonl" else f"{',' if n else '['}{row}")
        file.write("]" if path.suffix == ".json" else "")


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(path: str) -> dict[str, float]:
    from optimus_lightning.data import read_manifest

    before, began = peak_megabytes(), time.perf_counter()
    samples = read_manifest(path)
    opened, added = time.perf_counter(), peak_megabytes() - before
    rows = random.Random(0).sample(range(len(samples)), 10_000)
    assert all(samples[n].messages[1]["content"] == ANSWER.format(n) for n in rows)
    return {
        "rows": len(samples),
        "seconds": opened - began,
        "added": added,
        "each": (time.perf_counter() - opened) / len(rows),
    }


def main(suffixes: list[str]) -> bool:
    met = True
    for suffix in suffixes:
        results = []
        for count in COUNTS:
            with tempfile.TemporaryDirectory() as folder:
                write(path := Path(folder, f"manifest.{suffix}"), count)
                command, variables = (
                    [sys.executable, __file__, "--open", path],
                    os.environ | {"HF_ASSETS_CACHE": folder},
                )
                results.append(found := json.loads(subprocess.check_output(command, env=variables)))
                met &= found["rows"] == count and found["seconds"] < 10 and found["added"] < 200
                print(
                    f"{suffix:7} {count:9,} rows: open in {found['seconds']:.2f} s "
                    f"with {found['added']:.0f} MB beyond the imports, {found['each'] * 1e6:.0f} µs for a random row",
                    flush=True,
                )
        met &= all(
            results[1][cost] <= 11 * max(results[0][cost], least) for cost, least in (("seconds", 0), ("added", 1))
        )
    return met


if __name__ == "__main__":
    if sys.argv[1:2] == ["--open"]:
        print(json.dumps(measure(sys.argv[2])))
    else:
        sys.exit(not main(sys.argv[1:] or ["jsonl", "parquet", "json", "csv"]))
