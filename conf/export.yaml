defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

checkpoint: null
output: null
format: huggingface
module: null
base: null
dtype: null
weights_only: true

hydra:
  # An export leaves nothing but its output behind.
  run:
    dir: .
  output_subdir: null
  help:
    template: |
      usage: optimus export checkpoint=PATH output=PATH [key=value ...]

      Convert a checkpoint for use elsewhere, in one process on the CPU.

        optimus export checkpoint=last.ckpt output=model
        optimus export checkpoint=last.ckpt output=adapter format=peft
        optimus export 'checkpoint="epoch=0-step=600.ckpt"' output=whole.ckpt format=lightning

      Keys:
        checkpoint    a sharded or an ordinary Lightning checkpoint, on any fsspec path;
                      a name with "=" in it needs the two pairs of quotes shown above
        output        a local path that does not exist yet
        format        huggingface (the default; adapters are merged in), peft (adapters alone),
                      or lightning (one .ckpt file with all training state)
        module        attribute path of the Hugging Face model, if the LightningModule has several
        base          folder or hub name that supplies what the checkpoint lacks: a config, a processor
                      or frozen weights; by default the one that the model was loaded from
        dtype         float32, bfloat16 or float16; by default a model gets the type of base
        weights_only  false lets the checkpoint hold any Python object, and so run code
