"""`optimus preprocess`: make the training batches of `conf/preprocess.yaml` for trainers on other nodes."""

import os
import signal
import sys
from contextlib import suppress

import hydra
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import DictConfig

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.data.loader import usable_cores
from optimus_lightning.data.module import ChatDataModule
from optimus_lightning.data.producer import Producer
from optimus_lightning.plan.errors import OptimusError


@hydra.main(config_path=CONF_DIR, config_name="preprocess", version_base="1.3")
def main(cfg: DictConfig) -> None:
    try:
        if "path" not in cfg.data or not isinstance(data := instantiate(cfg.data, _convert_="all"), ChatDataModule):
            raise OptimusError("It needs the model.name=NAME and data.path=FILE of the training run.")
        workers = usable_cores() if cfg.workers is None else cfg.workers
        producer = Producer(data._train, data._identity, cfg.address, workers)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            print(f"Listening on {producer.address} with {workers} workers. Ctrl-C ends it.", flush=True)
            producer.serve()
    except (OptimusError, InstantiationException) as error:
        cause = error if isinstance(error, OptimusError) else error.__cause__
        if os.environ.get("HYDRA_FULL_ERROR") == "1" or not isinstance(cause, OptimusError):
            raise
        sys.exit(f"optimus preprocess: {cause}")
