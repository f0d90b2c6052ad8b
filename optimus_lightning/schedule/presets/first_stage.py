"""``first_stage``: 1F1B with whole encoders on the first stage, as Megatron-LM runs a multimodal model."""

from optimus_lightning.schedule.policies.one_f_one_b import chained
from optimus_lightning.schedule.preset import Encoders, Preset

PRESET = Preset(name="first_stage", candidates=chained, encoders=Encoders.FIRST_STAGE, balances=False)
