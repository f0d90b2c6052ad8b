"""A logger that keeps what it is given, and a reference that adds nothing for a batch of weight 0."""

from lightning.pytorch.loggers import Logger

from support.steps import Weighted


class History(Logger):
    name, version = "history", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append({"step": step, **metrics})


class Skipping(Weighted):
    """``states`` has the weights before each update."""

    def __init__(self, weights):
        super().__init__(weights)
        self.counts, self.states = iter(weights), []

    def backward(self, loss, *args, **kwargs):
        module = self.lightning_module
        if len(self.states) == len(self.gradients):
            self.states.append({name: p.detach().clone() for name, p in module.named_parameters()})
        super().backward(loss if next(self.counts) else loss.new_zeros((), requires_grad=True), *args, **kwargs)
