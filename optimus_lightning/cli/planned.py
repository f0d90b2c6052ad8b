"""A saved plan as overrides of `optimus train`'s config."""

import json
from dataclasses import asdict
from typing import Any

from optimus_lightning.planner.saved import SavedPlan


def overrides(plan: SavedPlan) -> list[str]:
    encoders = {name: {"_target_": "optimus_lightning.Plan", **asdict(own)} for name, own in plan.encoders.items()}
    values = {
        **{f"strategy.llm.{key}": value for key, value in asdict(plan.llm).items()},
        **{f"strategy.{key}": value for key, value in plan.arguments().items() if key not in ("llm", "encoders")},
        "trainer.devices": plan.devices,
        "trainer.num_nodes": plan.num_nodes,
        "trainer.accumulate_grad_batches": plan.accumulate_grad_batches,
        "data.batch_size": plan.batch_size,
        **({"trainer.precision": plan.precision} if plan.precision else {}),
    }
    # A mapping would be merged into the one plan that the config has for all encoders, so that is removed first.
    replaced = ["~strategy.encoders", f"+strategy.encoders={_written(encoders)}"]
    return [*(f"{key}={_written(value)}" for key, value in values.items()), *replaced]


def _written(value: Any) -> str:
    """Hydra's grammar is JSON without quotes around keys."""
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_written(each)}' for key, each in value.items())}}}"
    return json.dumps(value, separators=(",", ":"))
