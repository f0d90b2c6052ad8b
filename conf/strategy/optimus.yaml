# null leaves the choice to the strategy.
_target_: optimus_lightning.OptimusStrategy
llm:
  _target_: optimus_lightning.Plan
  pp: null
  dp: null
  layers: null
  interleave: null
schedule: auto
microbatch_size: null
loss_weight: tokens
timeout:
  _target_: datetime.timedelta
  minutes: 30
