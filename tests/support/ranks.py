"""Real gloo ranks that stay up between tests, as starting one costs more than most cases do."""

import gc
import logging
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from support.server import CONTEXT


def _serve(rank, world, folder, port, backend, timeout, pipe):
    gc.freeze()  # A full collection would walk the imports' 600,000 objects, and copy their pages.
    os.environ.update(LOCAL_RANK=str(rank), NODE_RANK="0")
    if backend == "nccl" and torch.cuda.device_count() < world:  # or NCCL would refuse two ranks on one GPU
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    os.chdir(folder)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    store = dist.TCPStore("127.0.0.1", port, timeout=timedelta(seconds=timeout))
    dist.init_process_group(backend, None, timedelta(seconds=timeout), world, rank, store)
    if torch.cuda.is_available():  # as Lightning does when it starts the group
        dist.group.WORLD.bound_device_id = torch.device("cuda", rank % torch.cuda.device_count())
    while (job := pipe.recv()) is not None:
        function, arguments = job
        try:
            pipe.send((True, function(**arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Ranks:
    def __init__(self, world, backend="gloo", timeout=60):
        self.world, self.backend, self.timeout = world, backend, timeout
        self._processes, self._pipes = [], []

    def run(self, function, seconds=120, **arguments):
        """Call a module-level function on every rank, and return the results in rank order."""
        results = {}
        try:
            for rank, succeeded, value in self._outcomes(function, seconds, arguments):
                if not succeeded:
                    pytest.fail(f"rank {rank} failed:\n{value or 'its process ended'}", pytrace=False)
                results[rank] = value
        except BaseException:
            self.close()
            raise
        return [results[rank] for rank in range(self.world)]

    def errors(self, function, seconds, **arguments):
        """Call a function that fails on every rank. Return each traceback, or None where the process ended."""
        outcomes = sorted(self._outcomes(function, seconds, arguments))
        assert not any(succeeded for _, succeeded, _ in outcomes)
        return [value for *_, value in outcomes]

    def _outcomes(self, function, seconds, arguments):
        if not self._processes:
            self._start()
        for pipe in self._pipes:
            pipe.send((function, arguments))
        waiting, deadline = {pipe: rank for rank, pipe in enumerate(self._pipes)}, time.monotonic() + seconds
        while waiting:
            ready = wait(list(waiting), max(0.0, deadline - time.monotonic()))
            if not ready:
                pytest.fail(f"ranks {sorted(waiting.values())} did not finish within {seconds} s")
            for pipe in ready:
                try:
                    outcome = pipe.recv()
                except EOFError:
                    outcome = False, None
                yield waiting.pop(pipe), *outcome

    def _start(self):
        self._folder = tempfile.TemporaryDirectory()
        self._store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        for rank in range(self.world):
            ours, theirs = CONTEXT.Pipe()
            arguments = (rank, self.world, self._folder.name, self._store.port, self.backend, self.timeout, theirs)
            self._processes.append(CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._processes:
            self._folder.cleanup()
            self._store = None
        self._processes, self._pipes = [], []
