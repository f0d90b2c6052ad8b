"""A Hydra script of your own that can sweep.

    python recipes/sweep.py -m pp=1,2 schedule=phases,optimus

It differs from a usual one in two places: `hydra_main` for `hydra.main`, and `RunSummary` among the callbacks.
"""

from dataclasses import dataclass

import lightning as L
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig

from optimus_lightning import MFU, BubbleRatio, OptimusStrategy, Plan
from optimus_lightning.cli import RunSummary, hydra_main
from optimus_lightning.zoo import TinyLlava, TinyLlavaDigits


@dataclass
class Config:
    devices: int = 2
    pp: int | None = None
    schedule: str = "auto"
    microbatch_size: int | None = None
    steps: int = 30


ConfigStore.instance().store(name="sweep", node=Config)


@hydra_main(config_name="sweep", version_base="1.3")
def main(cfg: Config) -> float:
    L.seed_everything(0)
    trainer = L.Trainer(
        strategy=OptimusStrategy(llm=Plan(pp=cfg.pp), schedule=cfg.schedule, microbatch_size=cfg.microbatch_size),
        callbacks=[BubbleRatio(), MFU(), RunSummary()],
        accelerator="cpu",
        devices=cfg.devices,
        max_steps=cfg.steps,
        default_root_dir=HydraConfig.get().runtime.output_dir,
        enable_checkpointing=False,
        logger=False,
    )
    trainer.fit(TinyLlava(), datamodule=TinyLlavaDigits())
    return float(trainer.callback_metrics["train/loss"])  # for a sweeper such as Optuna


if __name__ == "__main__":
    main()
