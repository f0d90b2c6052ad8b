"""Steps that call their parts several times or not at all, change as they go, or talk to other ranks."""

import numpy as np
import torch
from support import families, steps, toy
from support.steps import DECODER_HOOKS, UNTRIMMED, Llava, Toy, cases, check
from torch.distributed import all_reduce
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class TwoPasses(Llava):
    def training_step(self, batch, batch_idx):
        first = self.model(**batch).loss
        return first * self.model(**batch | {"pixel_values": batch["pixel_values"].flip(-1)}).loss


class DecoderTwice(Toy):
    by_targets = True

    def decode(self, hidden):
        return super().decode(super().decode(hidden))


class EncoderTwice(Toy):
    def training_step(self, batch, batch_idx):
        return self.vision(-batch["images"]).square().mean() + self.plain(batch)


class PassesVary(Toy):
    """In each step the ranks differ, and some batches make no call at all."""

    steps = 5

    def training_step(self, batch, batch_idx):
        hidden = self.embed(batch["input_ids"])
        for _ in range([(1, 1), (1, 3), (0, 1), (0, 0), (2, 1)][batch_idx][self.global_rank]):
            hidden = self.decode(hidden).tanh()
        return hidden.square().mean()


class NoCall(Llava):
    def training_step(self, batch, batch_idx):
        return self.model.get_input_embeddings()(batch["input_ids"]).square().mean()


class LateFeatureTarget(Llava):
    steps, says = 4, (UNTRIMMED,)

    def training_step(self, batch, batch_idx):
        output = self.model(**batch, output_hidden_states=True)
        if self.global_step < 2:
            return output.loss.square()
        states = output.hidden_states[-1].sin()[batch["input_ids"] == families.IMAGE]
        return output.loss + F.mse_loss(states, torch.cat(output.image_hidden_states).detach().view_as(states))


class LateLayerLoss(Llava):
    steps, says = 4, (DECODER_HOOKS,)

    def build(self):
        for layer in self.layers:
            layer.mlp.penalty = 0.0
            layer.mlp.register_forward_hook(self.penalise)

    def penalise(self, mlp, args, output):
        if self.global_step >= 2:
            mlp.penalty = output.square().mean()

    def training_step(self, batch, batch_idx):
        return self.model(**batch).loss + sum(layer.mlp.penalty for layer in self.layers)


class OneCheckpointForAllLayers(Toy):
    by_targets = True

    def decode(self, hidden):
        return checkpoint(super().decode, hidden, use_reentrant=True)


@cases(
    TwoPasses,
    DecoderTwice,
    OneCheckpointForAllLayers,
    EncoderTwice,
    PassesVary,
    NoCall,
    LateFeatureTarget,
    LateLayerLoss,
)
def test_calls_and_changes(ranks, case):
    ranks(2).run(check, case=case)


class MaskFromEmbeddings(Toy):
    by_targets = True

    def decode(self, hidden):
        keep = hidden.sum(dim=-1, keepdim=True) > 0
        for layer in self.layers:
            hidden = layer(hidden, keep)
        return hidden


class AroundTheParts(Toy):
    """Pixels, features and embeddings reach the loss, and text reaches the encoder."""

    def training_step(self, batch, batch_idx):
        embedded = self.embed(batch["input_ids"])
        features = self.vision(batch["images"] + embedded.mean())
        loss = self.decode(features).square().mean() + features.mean() * embedded.square().mean()
        return loss * batch["images"].std() if batch["images"].sum() > 0 else loss


@cases(MaskFromEmbeddings, AroundTheParts)
def test_values_may_pass_by_the_parts(ranks, case):
    ranks(2).run(check, case=case)


class Tuples(Toy):
    by_targets = True

    def collate(self, numbers):
        return tuple(super().collate(numbers).items())

    def targets(self, batch):
        return super().targets(dict(batch))

    def training_step(self, batch, batch_idx):
        return self.plain(dict(batch))


class Strings(Llava):
    by_targets = True

    def collate(self, numbers):
        return [f"sample {number}" for number in numbers]

    def processed(self, batch):
        return super().collate([int(line.split()[1]) for line in batch])

    def targets(self, batch):
        return super().targets(self.processed(batch))

    def training_step(self, batch, batch_idx):
        return self.model(**self.processed(batch)).loss


class Ragged(Toy):
    """Its keys share no length, and differ between the ranks."""

    by_targets = True

    def collate(self, numbers):
        return super().collate(numbers) | {f"extra {numbers[0]}": torch.zeros(7), "image_counts": torch.ones(1).long()}


@cases(Tuples, Strings, Ragged)
def test_a_batch_may_be_anything(ranks, case):
    ranks(2).run(check, case=case)


class OwnGenerators(Toy):
    by_targets = True

    def on_train_start(self):
        self.noise, self.order = torch.Generator().manual_seed(self.global_rank), np.random.default_rng(0)

    def decode(self, hidden):
        order = torch.as_tensor(self.order.permutation(steps.ROWS))
        hidden = super().decode(hidden[order] + torch.randn(hidden.shape, generator=self.noise))
        return hidden[order.argsort()] + torch.randn(toy.WIDTH, generator=self.noise)


def test_a_step_draws_from_its_own_generators_once(ranks):
    ranks(2).run(check, case=OwnGenerators)


class CountsAllTargets(Llava):
    def training_step(self, batch, batch_idx):
        all_reduce(count := torch.tensor(self.targets(batch)))
        return self.model(**batch, num_items_in_batch=count).loss * self.trainer.world_size


class GathersLosses(Llava):
    by_targets, accumulate, steps = True, 2, 3

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("highest", self.all_gather(loss).max())
        return loss


class ContrastsAcrossRanks(Toy):
    def training_step(self, batch, batch_idx):
        states = F.normalize(self.decode(self.inputs(batch))[:, 1])
        everyone = self.all_gather(states, sync_grads=True).flatten(0, 1)
        return (states @ everyone.T).logsumexp(dim=1).mean()


@cases(CountsAllTargets, GathersLosses, ContrastsAcrossRanks)
def test_collectives_in_a_step(ranks, case):
    ranks(2).run(check, case=case)
