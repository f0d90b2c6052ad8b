"""How Qwen2-Audio's processor lays out sound."""

from typing import Any

from torch import Tensor

from optimus_lightning.model.families.media import Media
from optimus_lightning.model.items import Call, Fields
from optimus_lightning.plan.errors import OptimusError

_FEATURES, _MASK = "input_features", "feature_attention_mask"


class Clips(Media):
    """``[clips, mel bins, frames]``, padded to one length. The tower gets them with a mask of one row per clip."""

    keys = (_FEATURES, _MASK)
    noun = "audio"

    def __init__(self, base: Any) -> None:
        super().__init__(base)
        self._lengths = base.audio_tower._get_feat_extract_output_lengths

    def expected(self, microbatch: Fields) -> bool:
        if all(microbatch.get(key) is not None for key in (*self.keys, "input_ids")):
            self._tokens(microbatch, sum(self._marks(microbatch)))  # also for a batch that was not split
        return super().expected(microbatch)

    def sizes(self, call: Call, microbatch: Fields) -> list[int] | None:
        features, *masks = (*call.args, *call.kwargs.values())
        by_clip = all(mask is None or (isinstance(mask, Tensor) and len(mask) == len(features)) for mask in masks)
        # The tower's dropout is functional, so it shows in no module. Dividing a call would change its masks.
        tower = self.config.audio_config
        drops = tower.dropout or tower.attention_dropout or tower.activation_dropout or tower.encoder_layerdrop
        return [features.shape[1:].numel()] * len(features) if by_clip and not drops else None

    def _tokens(self, batch: Fields, total: int) -> list[int]:
        if batch.get(_MASK) is None:
            raise OptimusError(f"The batch has {_FEATURES} but no {_MASK}. Pass on all the processor's outputs.")
        tokens = self._lengths(batch[_MASK].sum(dim=-1))[1].tolist()
        if total == len(tokens) < sum(tokens):
            raise OptimusError(
                "The batch has one audio token for each clip. The model would expand them and move the labels, so "
                "the supervised tokens cannot be counted. Let Qwen2AudioProcessor expand them: give it text and audio "
                "in one call."
            )
        return tokens
