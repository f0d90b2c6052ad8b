"""A batch counts by its targets if its loss is their mean, and otherwise as under DDP."""

import torch
from support.steps import Llava, cases, check
from torch.nn import functional as F


class ModelsOwn(Llava):
    by_targets = True


class MaskedInTheStep(ModelsOwn):
    """The batch's labels say nothing about the targets."""

    def collate(self, numbers):
        batch = super().collate(numbers)
        return batch | {"labels": batch["input_ids"].clone()}

    def masked(self, batch):
        return batch["labels"].masked_fill(batch["labels"] < 20, -100)

    def targets(self, batch):
        return super().targets({"labels": self.masked(batch)})

    def training_step(self, batch, batch_idx):
        return self.model(**batch | {"labels": self.masked(batch)}).loss


class ItemsInBatch(ModelsOwn):
    def collate(self, numbers):
        batch = super().collate(numbers)
        return batch | {"num_items_in_batch": torch.tensor(self.targets(batch))}


class OwnMean(ModelsOwn):
    def training_step(self, batch, batch_idx):
        losses, used = self.token_losses(batch)
        return (losses * used).sum() / used.sum()


class MeanOfSelected(OwnMean):
    def training_step(self, batch, batch_idx):
        losses, used = self.token_losses(batch)
        return {"loss": losses[used].mean()}


@cases(ModelsOwn, MaskedInTheStep, ItemsInBatch, OwnMean, MeanOfSelected)
def test_a_mean_over_targets_equals_one_big_batch(ranks, case):
    ranks(2).run(check, case=case)


class Summed(Llava):
    def training_step(self, batch, batch_idx):
        logits, labels = self.logits(batch)[:, :-1], batch["labels"][:, 1:]
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / 50


class MeanOverSamples(Llava):
    def training_step(self, batch, batch_idx):
        losses, used = self.token_losses(batch)
        return (losses.sum(dim=1) / used.sum(dim=1)).mean()


class MeanOverPositions(MeanOverSamples):
    def training_step(self, batch, batch_idx):
        return self.token_losses(batch)[0].mean()


class Preferences(MeanOverSamples):
    """DPO, with the chosen answers in the first half of the batch."""

    def training_step(self, batch, batch_idx):
        chosen, rejected = self.token_losses(batch)[0].sum(dim=1).chunk(2)
        return -F.logsigmoid(0.1 * (rejected - chosen)).mean()


@cases(Summed, MeanOverSamples, MeanOverPositions, Preferences)
def test_any_other_loss_equals_ddp(ranks, case):
    ranks(2).run(check, case=case)


class SometimesAMean(Llava):
    """The ranks disagree from the second window on. That window's backwards have started before anyone knows."""

    steps, says = 3, ("Batches count alike from now on.*loss_weight=",)

    def batches(self):
        first, second, third = super().batches()
        return [first | {"mean": True}, second | {"mean": torch.distributed.get_rank() == 0}, third | {"mean": True}]

    def weight(self, batch):
        self.windows = getattr(self, "windows", 0) + 1
        if self.windows == 1:
            torch.distributed.all_reduce(total := torch.tensor(float(self.targets(batch))))
            self.typical = float(total) / 2
        return self.targets(batch) / self.typical if batch["mean"] and self.windows < 3 else 1

    def training_step(self, batch, batch_idx):
        mean, loss = batch.pop("mean"), self.model(**batch).loss
        return loss if mean else loss.square()


def test_a_loss_that_is_a_mean_in_some_batches_only_says_so(ranks):
    ranks(2).run(check, case=SometimesAMean)
