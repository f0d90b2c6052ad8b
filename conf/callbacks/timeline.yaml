defaults:
  - optimus

timeline:
  _target_: optimus_lightning.Timeline
  dirpath: ${trainer.default_root_dir}/timelines
  steps: null # with every_n_steps also null: the tenth step, or the last one of a shorter fit
  every_n_steps: null
  ranks: null # the first balance group
  format: png # or svg
  predicted: true
