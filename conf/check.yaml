defaults:
  - train
  - _self_

tolerance: null # of the relative gradient error; null suits the precision

hydra:
  help:
    template: |
      usage: optimus check data.path=FILE [key=value ...]
             optimus check [group=option ...] [key=value ...]

      With data.path, decode every row as training would, and list the bad ones by file and row. Show a sample
      with its trained tokens marked, plot the lengths and media per sample, and save their mix for `optimus plan`.
      The exit status is 1 if any row is bad.

        optimus check data.path=photos/                 with the processor of SmolVLM-256M-Instruct
        optimus check data.path=my.jsonl model.name=NAME data.max_length=4096

      It loads no weights. It reads model.name and these keys of data: path, val_path, weights, columns, media_root,
      allow_urls, encoding, image_size, max_length, too_long, last_turn_only, boxes, video_fps, video_frames and
      workers (by default one for each core).

      Otherwise, run one optimizer step under the strategy and in one process, and compare their gradients.
      The exit status is 1 if they differ by more than rounding explains.

        optimus check                                   the default recipe, on two pipeline stages
        optimus check experiment=two_encoders_digits    a model with a hand-written layout
        optimus check trainer.devices=4 strategy.llm.pp=2 trainer.precision=bf16-mixed

      It takes the groups and keys that `optimus train --help` lists, and:
        tolerance   the largest relative error of the whole gradient; one parameter may have ten times as much.
                    By default 1e-4, 2e-3 for float32 on CUDA, and 5e-2 for 16-bit precisions.
