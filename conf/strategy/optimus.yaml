# null leaves the choice to the strategy.
_target_: optimus_lightning.OptimusStrategy
llm:
  _target_: optimus_lightning.Plan
  pp: null
  tp: 1
  ep: 1
  dp: null
  layers: null
  interleave: null
  v_shape: false
encoders:
  _target_: optimus_lightning.Plan
  pp: null
  tp: 1
  dp: null
schedule: auto
memory_limit: null
microbatch_size: null
batch_scope: rank
shard_optimizer: true
loss_weight: null
timeout:
  _target_: datetime.timedelta
  minutes: 30
