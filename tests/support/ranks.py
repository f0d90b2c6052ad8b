"""Real gloo ranks that stay up between tests, as starting one costs more than most cases do."""

import logging
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["optimus_lightning", "transformers.modeling_utils"])


def _serve(rank, world, folder, backend, pipe):
    import torch
    import torch.distributed as dist

    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0")
    os.chdir(folder)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=60), world, rank)
    while (job := pipe.recv()) is not None:
        function, arguments = job
        try:
            pipe.send((True, function(**arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, world, backend="gloo"):
        self.world, self.backend = world, backend
        self._processes, self._pipes = [], []

    def run(self, function, seconds=120, **arguments):
        """Call a module-level function on every rank, and return the results in rank order."""
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results, deadline = {}, time.monotonic() + seconds
        try:
            while len(results) < self.world:
                waiting = [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]
                ready = wait(waiting, max(0.0, deadline - time.monotonic()))
                if not ready:
                    pytest.fail(f"only ranks {sorted(results)} of {self.world} finished within {seconds} s")
                for pipe in ready:
                    rank, (succeeded, value) = self._pipes.index(pipe), pipe.recv()
                    if not succeeded:
                        pytest.fail(f"rank {rank} failed:\n{value}", pytrace=False)
                    results[rank] = value
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.world)]

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.world):
            ours, theirs = _CONTEXT.Pipe()
            arguments = (rank, self.world, self._folder.name, self.backend, theirs)
            self._processes.append(_CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []
