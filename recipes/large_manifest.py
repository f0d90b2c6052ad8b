"""Time how long manifests of 100,000 and 1,000,000 rows take to open, and measure the memory that it takes.

    python recipes/large_manifest.py

Each file is opened in a fresh process, whose peak includes PyTorch and Lightning. It needs Linux, and about 300 MB of
temporary files. The exit status is 1 if a million rows take over 30 s or 500 MB, or over 15 times as long as a tenth.
"""

import csv
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COUNTS = (100_000, 1_000_000)
ANSWER = "A café by the sea, with {} tables, a striped awning and a dog that sleeps in the shade by the door."


def write(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(("id", "file_name", "text"))
            csv.writer(file).writerows((n, f"images/{n:08}.jpg", ANSWER.format(n)) for n in range(count))
            return
        for n in range(count):
            turns = [{"from": "human", "value": "<image>\nDescribe it."}, {"from": "gpt", "value": ANSWER.format(n)}]
            row = json.dumps({"id": n, "image": f"images/{n:08}.jpg", "conversations": turns}, ensure_ascii=False)
            file.write(f"{row}\n" if path.suffix == ".jsonl" else f"{',' if n else '['}{row}")
        file.write("]" if path.suffix == ".json" else "")


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def measure(path: str) -> dict[str, float]:
    from optimus_lightning.data import read_manifest

    before, began = peak_megabytes(), time.perf_counter()
    samples = read_manifest(path)
    opened, rows = time.perf_counter(), random.Random(0).sample(range(len(samples)), 10_000)
    assert all(samples[n].messages[1]["content"] == ANSWER.format(n) for n in rows)
    each = (time.perf_counter() - opened) / len(rows)
    return {"rows": len(samples), "seconds": opened - began, "each": each, "before": before, "peak": peak_megabytes()}


def main() -> bool:
    met = True
    with tempfile.TemporaryDirectory() as folder:
        for suffix in ("jsonl", "json", "csv"):
            path, seconds = Path(folder, f"manifest.{suffix}"), []
            for count in COUNTS:
                write(path, count)
                found = json.loads(subprocess.check_output([sys.executable, __file__, path]))
                seconds.append(found["seconds"])
                met &= found["rows"] == count and found["seconds"] < 30 and found["peak"] < 500
                print(
                    f"{suffix:5} {count:9,} rows, {path.stat().st_size / 1e6:3.0f} MB: opens in {seconds[-1]:.2f} s, "
                    f"peak {found['peak']:.0f} MB ({found['peak'] - found['before']:.0f} MB after the imports), "
                    f"{found['each'] * 1e6:.0f} µs for a random row"
                )
            met &= seconds[1] < 15 * seconds[0]
            path.unlink()
    return met


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1])))
    else:
        sys.exit(not main())
