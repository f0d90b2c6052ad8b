"""``balanced``: 1F1B over the encoders' and the LLM's layers as one chain, cut into equal stages."""

from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.preset import Encoders, Preset

PRESET = Preset(name="balanced", candidates=chained, encoders=Encoders.CHAIN, balances=False, interleaves=True)
