"""What ``make gpu`` runs: NCCL, the tests on CUDA, and a race against DDP in bf16. It writes ``gpu-report.md``.

It needs neither Hydra nor a network. With one GPU, the ranks share it. With none, it runs a little of each on the CPU.
"""

import os
import platform
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch
import torch.distributed as dist
from rich.console import Console

from optimus_lightning.bench import BenchError, choose_settings, run_bench
from optimus_lightning.report import print_standings

ROOT, GPUS = Path(__file__).parents[1], torch.cuda.device_count()
NCCL_SECONDS, TEST_SECONDS = 60, 360
# NCCL refuses two ranks on one GPU of one host, so each rank claims a host of its own. Its timings then mean nothing.
SHARING = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}


def talk(rank: int, store: str) -> None:
    if GPUS < 2:
        os.environ.update(SHARING, NCCL_HOSTID=f"rank{rank}")
    torch.cuda.set_device(device := torch.device("cuda", rank % GPUS))
    dist.init_process_group("nccl", store, timedelta(seconds=NCCL_SECONDS), 2, rank, device_id=device)
    dist.all_reduce(value := torch.full((1,), 1.0 + rank, device=device))
    (dist.recv if rank else dist.send)(value.mul_(1 - rank), 1 - rank)
    assert value.item() == 3
    dist.destroy_process_group()


def try_nccl() -> tuple[bool, str]:
    if not GPUS:
        return False, "Skipped: there is no GPU."
    manner = "on two GPUs" if GPUS > 1 else "between two ranks on one GPU"
    with tempfile.TemporaryDirectory() as folder:
        ranks = torch.multiprocessing.spawn(talk, (Path(folder, "store").as_uri(),), nprocs=2, join=False)
        try:
            if any(ranks.join(NCCL_SECONDS / 2) for _ in range(2)):
                return True, f"A collective and a transfer work {manner}."
            return False, f"It hangs {manner}, so the tests use gloo alone."
        except torch.multiprocessing.ProcessException as error:
            return False, f"It fails {manner}, so the tests use gloo alone: {str(error).strip().splitlines()[-1]}"
        finally:
            for process in ranks.processes:
                process.kill()


def run_tests(nccl: bool) -> tuple[bool, str]:
    environment = os.environ | {"GPU_TESTS_NCCL": "1" * nccl, "GPU_TESTS_ON_CPU": "1" * (not GPUS)}
    environment |= SHARING if nccl and GPUS < 2 else {}
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pytest", "tests/strategy/test_gpu.py", f"--junitxml={folder}/tests.xml", "-q"]
        command += [f"--session-timeout={TEST_SECONDS}", *(() if GPUS else ("-k", "llava or bf16 or gpu_only"))]
        status = subprocess.run(command, cwd=ROOT, env=environment).returncode
        cases = list(ElementTree.parse(f"{folder}/tests.xml").iter("testcase"))
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = Counter(found.get("message") for case in cases if (found := case.find("skipped")) is not None)
    where = "on CUDA" if GPUS else "on the CPU, which is a small part of them"
    lines = [f"{len(cases) - len(failed) - skipped.total()} passed {where}.", ""]
    lines += [f"- Failed: `{name}`" for name in failed] + [f"- Skipped {n}: {why}" for why, n in skipped.items()]
    lines += [f"- The rest did not run: pytest ended with status {status}."] * bool(status and not failed)
    return not status, "\n".join(lines)


def race() -> tuple[bool, str]:
    size = {"mode": "gpu", "rounds": 4} if GPUS else {"mode": "real", "rounds": 1, "microbatches": 8, "llm_layers": 4}
    options = {"workload": "llava", "precision": "bf16-mixed", "counts": "skewed", "steps": 1}
    try:
        results = run_bench(choose_settings(contenders=["bare", "ddp", "expert_ddp"], **options, **size))
    except BenchError as error:
        return False, f"Failed: {str(error).strip().splitlines()[-1]}"
    with (console := Console(width=110, color_system=None)).capture() as table:
        print_standings(results.standings(), console)
    remark = "" if GPUS > 1 else "\n\nThis shows that the race runs. A gain would need a GPU for each rank."
    return all(row.loss_agrees for row in results.standings()[0].rows), f"```\n{table.get().rstrip()}\n```{remark}"


def main() -> None:
    hardware = f"{GPUS} x {torch.cuda.get_device_name()}" if GPUS else "No GPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "transformers"))
    nccl, said = try_nccl()
    (tested, tests), (raced, table) = run_tests(nccl), race()
    sections = {"NCCL": said, "Tests": tests, "A LLaVA on padded chats, in bf16": table}
    report = f"## On GPUs\n\n{hardware}; Python {platform.python_version()}, {versions}.\n"
    report += "".join(f"\n### {title}\n\n{text}\n" for title, text in sections.items())
    (ROOT / "gpu-report.md").write_text(report)
    print(f"\n{report}\nThis is in gpu-report.md.")
    sys.exit(not (tested and raced and (nccl or GPUS < 2)))


if __name__ == "__main__":
    main()
