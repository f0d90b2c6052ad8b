"""Parameters in one flat buffer, of which each of their replicas updates one range."""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from optimus_lightning import internals
from optimus_lightning.distributed.collectives import Communicator, Wait
from optimus_lightning.model.watched import Watched, storage_users

BUCKET_BYTES = 32 << 20
HOST_BUCKET_BYTES = 4 << 20  # on the CPU, larger ones leave a longer wait after the last backward


def batches(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Runs of one dtype, each worth a collective."""
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        batch: list[nn.Parameter] = []
        size = 0
        for parameter in (parameter for parameter in parameters if parameter.dtype == dtype):
            if batch and size + parameter.nbytes > (HOST_BUCKET_BYTES if parameter.is_cpu else BUCKET_BYTES):
                yield batch
                batch, size = [], 0
            batch.append(parameter)
            size += parameter.nbytes
        yield batch


def summing_dtype(parameter: Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def take_flat(parameters: Sequence[nn.Parameter], size: int) -> Tensor:
    """Move the parameters' gradients into one buffer of ``size``, with zeros where there are none."""
    flat, start = torch.empty(size, dtype=summing_dtype(parameters[0]), device=parameters[0].device), 0
    for parameter in parameters:
        view, start = flat[start : start + parameter.numel()], start + parameter.numel()
        if parameter.grad is None:
            view.zero_()
        else:
            view.view(parameter.shape).copy_(parameter.grad)
        parameter.grad = None
    flat[start:] = 0
    return flat


class Bucket:
    """Parameters as views of one buffer. ``spans`` has the range of each that this rank updates, if any."""

    def __init__(self, parameters: list[nn.Parameter], communicator: Communicator, llm: bool) -> None:
        self.parameters, self.communicator, self.llm = parameters, communicator, llm
        *self._starts, total = [0, *accumulate(parameter.numel() for parameter in parameters)]
        self._rows = parameters[0].new_zeros(communicator.size, -(-total // communicator.size))
        self._low = communicator.index * self._rows.shape[1]
        flat, places = self._rows.view(-1), list(zip(parameters, self._starts, strict=True))
        self._views = [flat[start : start + p.numel()].view(p.shape) for p, start in places]
        high = self._low + self._rows.shape[1]
        self.spans = [(_clamp(self._low - start, p), _clamp(high - start, p)) for p, start in places]
        self._arriving: Wait | None = None
        self.adopt()
        self._users = storage_users(self._rows)

    def adopt(self) -> None:
        """Take in the values of parameters whose data something has replaced."""
        with internals.without_subclasses():
            for parameter, view in zip(self.parameters, self._views, strict=True):
                if parameter.data_ptr() != view.data_ptr():
                    self.await_weights()
                    parameter.data = view.copy_(parameter.data)

    def disband(self) -> None:
        """Give each parameter a storage of its own again, as saving it would otherwise save the whole buffer."""
        self.await_weights()
        for parameter in self.parameters:
            parameter.data = parameter.data.clone()
        self._views, self._rows = [], self._rows.new_empty(0)

    def reduce(self, whole: bool) -> Wait:
        """Start to sum the gradients that the parameters have now, ``whole`` or else for this rank's range."""
        flat = take_flat(self.parameters, self._rows.numel())
        group = self.communicator
        return group.all_reduce(flat) if whole else group.reduce_scatter(flat.view_as(self._rows))

    def gradients(self, summed: Tensor, whole: bool) -> Iterator[Tensor]:
        """Each parameter's gradient in the result of ``reduce``, or this rank's span of it."""
        for view, start, (low, high) in zip(self._views, self._starts, self.spans, strict=True):
            if whole:
                yield summed[start : start + view.numel()].view(view.shape)
            else:
                yield summed[start + low - self._low :][: high - low]

    def narrow(self, spans: dict[nn.Parameter, Tensor]) -> Callable[[], None]:
        """Make each parameter look like this rank's span of it, until the returned function is called.

        ``spans`` has the gradients of the parameters that do not carry a whole one.
        """
        self.adopt()
        wholes = [parameter.grad for parameter in self.parameters]
        for parameter, view, whole, (low, high) in zip(self.parameters, self._views, wholes, self.spans, strict=True):
            gradient = spans.get(parameter) if whole is None else whole.reshape(-1)[low:high]
            parameter.grad, parameter.data = None, view.view(-1)[low:high]
            parameter.grad = gradient if high > low else None

        def widen() -> None:
            for parameter, view, whole in zip(self.parameters, self._views, wholes, strict=True):
                parameter.grad, parameter.data = None, view
                parameter.grad = whole

        return widen

    def share_weights(self) -> None:
        """Start to gather the replicas' updates. Whatever uses one of the parameters first waits for them."""
        viewed = storage_users(self._rows) > self._users  # as by a cached state_dict(), whose use would go unnoticed
        self._arriving = self.communicator.all_gather(self._rows)
        for parameter in self.parameters:
            Watched.watch(parameter, "arriving", self.await_weights)
        if viewed:
            self.await_weights()

    def await_weights(self) -> None:
        arriving, self._arriving = self._arriving, None
        if arriving is not None:
            for parameter in self.parameters:
                Watched.release(parameter, "arriving")
            with torch.inference_mode(False):
                arriving()


def _clamp(index: int, tensor: Tensor) -> int:
    return max(0, min(index, tensor.numel()))
