"""`optimus preprocess`: make the training batches of `conf/preprocess.yaml` for trainers on other nodes."""

import signal
from contextlib import suppress

import hydra
from hydra.utils import instantiate
from omegaconf import DictConfig

from optimus_lightning.cli import CONF_DIR
from optimus_lightning.cli.arguments import exit_on_bad_input
from optimus_lightning.data.loader import usable_cores
from optimus_lightning.data.module import ChatDataModule
from optimus_lightning.data.producer import Producer
from optimus_lightning.data.wire import KEY_FILE
from optimus_lightning.errors import OptimusError


@hydra.main(config_path=CONF_DIR, config_name="preprocess", version_base="1.3")
def main(cfg: DictConfig) -> None:
    with exit_on_bad_input("preprocess"):
        if "path" not in cfg.data or not isinstance(data := instantiate(cfg.data, _convert_="all"), ChatDataModule):
            raise OptimusError("It needs the model.name=NAME and data.path=FILE of the training run.")
        workers = usable_cores() if cfg.workers is None else cfg.workers
        key = cfg.data.get("producer_key", KEY_FILE)
        producer = Producer(data._train, data._identity, cfg.address, workers, key)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            print(f"Trainers need the key in {key}, at that path or as their data.producer_key.")
            print(f"Listening on {producer.address} with {workers} workers. Ctrl-C ends it.", flush=True)
            producer.serve()
