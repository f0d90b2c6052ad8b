bubble_ratio:
  _target_: optimus_lightning.BubbleRatio
mfu:
  _target_: optimus_lightning.MFU
  peak_flops: null
