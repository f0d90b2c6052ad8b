defaults:
  - _self_
  - model: tiny_llava
  - data: ${model}_digits
  - strategy: optimus
  - trainer: default
  - callbacks: ${strategy}
  - logger: csv
  # A model or an experiment keeps its settings for one strategy in a file of that name, so it runs under the others too.
  - optional model@strategy: ${model}/${strategy}
  - experiment: null
  - optional experiment@strategy: ${experiment}/${strategy}
  # Hydra would set the root logger to INFO, where libraries report every HTTP request.
  - override hydra/hydra_logging: none
  - override hydra/job_logging: none

seed: 0
ckpt_path: null # a checkpoint to resume from, or last
save_every: null # steps between checkpoints; null saves after each epoch
val_every: null # steps between validations, besides that after each epoch
keep_best: false # whether to keep, and export, the checkpoint with the lowest held-out loss
export: null # huggingface or peft: what to write to the output folder at the end
export_dtype: null # float32, bfloat16 or float16; null is the type of the model that training began with
objective: null # what a sweeper such as Optuna optimises; null is val/loss or step_seconds, as the sweep is ranked

hydra:
  callbacks:
    first_rank_saves:
      _target_: optimus_lightning.cli.rendezvous.FirstRankSaves
  help:
    template: |
      usage: optimus train [group=option ...] [key=value ...]

      Train a model, and report its held-out loss or accuracy before and after.

        optimus train model.name=NAME data.path=my.jsonl    fine-tune on your own files, and export the result
        optimus train resume=FOLDER                go on with the run in this output folder
        optimus train plan=FILE                    train with a plan from `optimus plan`
        optimus train                              a small LLaVA from scratch, on two pipeline stages
        optimus train experiment=smolvlm_digits    fine-tune SmolVLM-256M-Instruct
        optimus train strategy=ddp                 the same training under DDP
        optimus train trainer.devices=4 strategy.llm.pp=2 strategy.schedule=phases
        optimus train -m strategy.llm.pp=1,2       a sweep, which ends with a ranked table

      Main keys:
        model.name, data.path   a Hugging Face name or folder, and the file, folder, URL or Hub data set to tune it on
        model.tune, model.lr    what a fine-tuning trains (lora, projector or full), and the learning rate
        model.parts             which of encoder, projector and llm train; model.adapter goes on from an adapter
        data.columns            what your own fields hold, such as '{picture:image,description:answer}'
        data.batch_size         samples for each device; data.max_length and data.image_size limit your own
        trainer.devices, .num_nodes, .precision, .max_steps, .accumulate_grad_batches    as in Lightning
        strategy.llm.pp, .tp, .dp    the LLM's parallel sizes; null leaves pp or dp to the planner
        strategy.schedule       auto, first_stage, balanced, phases, optimus, disttrain or dip
        save_every, export      steps between checkpoints, and what to write at the end: huggingface or peft
        val_every, keep_best    steps between validations, and whether to keep and export the best checkpoint

      Groups and their options:
        model:      tiny_llava, smolvlm, two_encoders, finetune
        data:       tiny_llava_digits, smolvlm_digits, two_encoders_digits (follows the model), chat
        strategy:   optimus, ddp
        trainer:    default, kubeflow
        callbacks:  optimus, timeline, ddp, none (follows the strategy)
        logger:     csv, none
        experiment: wide_llava_digits, smolvlm_digits, two_encoders_digits, finetune, qwen2_5_vl_7b, qwen2_5_vl_72b

      Set a key with key=value, and add any other argument of a group's _target_ with +key=value.
