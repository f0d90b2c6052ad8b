llm:
  pp: 2
layout:
  _target_: optimus_lightning.Layout
  layers: model.llm.model.layers
  encoders:
    vision:
      _target_: optimus_lightning.Encoder
      module: model.vision
      layers: model.vision.tower.encoder.layer
      inputs: [images]
      counts: image_counts
    audio:
      _target_: optimus_lightning.Encoder
      module: model.audio
      layers: model.audio.tower.layers
      inputs: [clips]
      counts: clip_counts
