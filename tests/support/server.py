"""The process that ranks and commands are forked from. It does their imports once, which take over 10 s."""

import multiprocessing

# No module of a single command: hydra_main reads the command line when that is imported.
_PRELOADED = [
    *(f"optimus_lightning.{room}" for room in ("bench", "cli", "zoo")),
    "transformers.modeling_utils",
    "peft",
    "pytest",
    "hypothesis",
]

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(_PRELOADED)
