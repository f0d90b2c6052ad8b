"""`optimus bench`: run the races that `conf/bench.yaml` describes, and print their tables."""

import json
import sys
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf
from rich.console import Console

from optimus_lightning.bench import BenchError, choose_settings, run_bench
from optimus_lightning.bench.settings import OPTIONS
from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import check_keys, writable
from optimus_lightning.errors import OptimusError
from optimus_lightning.report import print_standings


@hydra.main(config_path=CONF_DIR, config_name="bench", version_base="1.3")
def main(cfg: DictConfig) -> None:
    check_keys("bench", cfg, (*OPTIONS, "output"))
    options: Any = OmegaConf.to_container(cfg, resolve=True)
    try:
        output = None if (output := options.pop("output", None)) is None else writable("output", output)
        settings = choose_settings(**options)
        with Console(stderr=True).status("starting the ranks", refresh_per_second=2) as status:
            results = run_bench(settings, status.update)
    except (OptimusError, BenchError) as error:
        sys.exit(f"optimus bench: {error}")

    tables = results.standings()
    print_standings(tables)
    print(f"Machine: {results.machine}")
    if output:
        output.write_text(json.dumps(results.to_dict(), indent=1) + "\n")
        print(f"Wrote {output}")
    wrong = sorted({row.contender for table in tables for row in table.rows if not row.loss_agrees})
    if wrong:
        sys.exit(f"optimus bench: {', '.join(wrong)} did not train as one process does, so the race is void.")
