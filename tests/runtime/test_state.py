"""What a step, a hook or a layer changes beside the gradients ends up as under DDP."""

import peft
import torch
from support.steps import DECODER_HOOKS, UNTRIMMED, Llava, Toy, cases, check
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset

ONE_BY_ONE = "The batches of a window run one by one, as the step or a hook changes the module"


class NormInProjector(Llava):
    by_targets, says = True, ("Calls of 'vision' stay with their step, as it has batch statistics",)

    def build(self):
        self.projector.act = nn.Sequential(nn.BatchNorm1d(16), self.projector.act)


class NormsAroundDecoder(Toy):
    by_targets, accumulate = True, 2

    def build(self):
        self.before, self.after = nn.BatchNorm1d(16), nn.BatchNorm1d(16)

    def decode(self, hidden):
        return self.after(super().decode(self.before(hidden.mT).mT).mT).mT


class Usage(nn.Module):
    """Counts the items that it has seen, as a codebook does."""

    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, hidden):
        self.count += len(hidden)
        return hidden


class BufferInProjector(Llava):
    by_targets, says = True, ("Calls of 'vision' stay with their step, as it changes its own state",)

    def build(self):
        self.projector.act = nn.Sequential(Usage(), self.projector.act)

    def on_train_batch_end(self, *_):
        self.seen.append(self.projector.act[0].count.clone())


class Counter(Llava):
    by_targets, accumulate, steps, says, tokens = True, 2, 3, (ONE_BY_ONE,), 0

    def training_step(self, batch, batch_idx):
        self.tokens += int(batch["attention_mask"].sum())
        loss = self.model(**batch).loss
        self.seen.append((self.tokens, loss.detach()))
        return loss


class ListOfLosses(Llava):
    by_targets = True

    def training_step(self, batch, batch_idx):
        self.seen.append((loss := self.model(**batch).loss).detach())
        return loss

    def on_train_epoch_end(self):
        self.log("mean", torch.stack(self.seen).mean(), sync_dist=True)


class Stopping(Llava):
    by_targets, steps = True, 4

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.trainer.should_stop = self.global_step == 1
        return loss


class SetOnLayers(Llava):
    """Each rank's step sets a value of its own on layers of both stages."""

    by_targets = True

    def training_step(self, batch, batch_idx):
        for layer in self.layers:
            layer.self_attn.scaling = 0.1 + 0.2 * batch_idx + 0.5 * self.global_rank
        return self.model(**batch).loss


class EvalInTheStep(Llava):
    """The first pass sees no dropout, wherever its layers run."""

    by_targets = True

    def build(self):
        for layer in self.layers:
            layer.self_attn.attention_dropout = 0.5

    def training_step(self, batch, batch_idx):
        loss = self.model.eval()(**batch).loss
        self.model.train()
        return loss


@cases(
    NormInProjector, NormsAroundDecoder, BufferInProjector, Counter, ListOfLosses, Stopping, SetOnLayers, EvalInTheStep
)
def test_state(ranks, case):
    ranks(2).run(check, case=case)


class ScaleFromHook(Toy):
    """The step reads, after its calls, what a hook has set for its batch."""

    accumulate, steps, says, start, scale = 3, 3, (ONE_BY_ONE,), 0, 1.0

    def on_train_batch_start(self, batch, batch_idx):
        if batch_idx >= self.start:
            self.scale = 1 / (2 + batch_idx)

    def training_step(self, batch, batch_idx):
        return self.plain(batch) * self.scale


class LateScaleFromHook(ScaleFromHook):
    """It starts at the last batch of a window whose first two are still open."""

    start = 5


class RefilledBatches(Toy):
    by_targets, accumulate, steps = True, 2, 3

    def collate(self, numbers):
        batch = super().collate(range(4))
        generator = torch.Generator().manual_seed(numbers[0])
        labels = torch.randint(3, 24, batch["labels"].shape, generator=generator)
        return batch | {"labels": labels, "images": torch.randn(batch["images"].shape, generator=generator)}

    def train_dataloader(self):
        return DataLoader(Refilling(self.batches()), batch_size=None)


class Refilling(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        buffers = {key: torch.empty_like(value) for key, value in self.batches[0].items()}
        return ({key: buffers[key].copy_(value) for key, value in batch.items()} for batch in self.batches)


@cases(ScaleFromHook, LateScaleFromHook, RefilledBatches)
def test_state_under_accumulation(ranks, case):
    ranks(2).run(check, case=case)


def lora():
    return peft.LoraConfig(r=2, target_modules=r".*language_model.*[qv]_proj", init_lora_weights=False)


class AdapterForEachBatch(Llava):
    by_targets, accumulate, steps, says = True, 2, 3, (ONE_BY_ONE,)

    def build(self):
        self.model = peft.get_peft_model(self.model, lora())
        self.model.add_adapter("other", lora())

    def configure_optimizers(self):
        return torch.optim.SGD([p for name, p in self.named_parameters() if "lora" in name], 0.1)

    def training_step(self, batch, batch_idx):
        self.model.set_adapter(["default", "other"][(batch_idx + self.global_rank) % 2])
        return self.model(**batch).loss


class BaseAsTeacher(Llava):
    says = (UNTRIMMED,)

    def build(self):
        self.model = peft.get_peft_model(self.model, lora())

    def training_step(self, batch, batch_idx):
        with torch.no_grad(), self.model.disable_adapter():
            target = self.logits(batch)
        return F.mse_loss(self.logits(batch), target)


@cases(AdapterForEachBatch, BaseAsTeacher)
def test_adapters_travel_with_a_call(ranks, case):
    ranks(2).run(check, case=case)


class RecordingHooks(Llava):
    by_targets, says = True, (DECODER_HOOKS,)

    def build(self):
        for index, layer in enumerate(self.layers):
            layer.register_forward_hook(lambda _, __, out, index=index: self.seen.append((index, out.detach().std())))


def test_what_hooks_record_on_other_stages_reaches_the_step_in_order(ranks):
    ranks(2).run(check, case=RecordingHooks)
