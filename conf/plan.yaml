defaults:
  - plan/keys@_global_
  - cluster: h100
  - train
  - _self_

hydra:
  help:
    template: |
      usage: optimus plan [group=option ...] [key=value ...]

      Rank the plans for a model and a cluster by simulation, and save the best for `optimus train plan=FILE`.

        optimus plan model.name=Qwen/Qwen2.5-VL-7B-Instruct devices=16 batch=128
        optimus plan experiment=smolvlm_digits cluster=cpu measure=profile.json
        optimus plan experiment=optimus_3072 output=plans.json chart=step.png

      The model is one of:
        model.name=NAME      a Hugging Face name or folder; only its config is read
        shapes=...           plain shapes: '{llm:{layers:32,width:4096,heads:32},vision:{layers:24,width:1024,heads:16}}'
        model=, experiment=  a LightningModule and its data, as `optimus train` takes them

      Keys:
        cluster          a100, h100, h200, h800, cpu, or a YAML file; cluster.memory_gib=40 changes one figure
        devices, batch   all devices, and the samples of a step; by default those that `optimus train` would have
        precision        as in Lightning; by default the model's, or bf16-true for shapes
        recompute        true if the model checkpoints every layer by itself
        mix              a file from `optimus check data.path=...`; by default the data's first samples
        profile, measure a profile to read, or one to measure on this machine and save; by default costs are analytic
        schedules        those to search; all by default
        llm.pp, .tp, .dp, .interleave, encoders.pp, .tp, microbatch_size    what the search leaves as it is
        unfixed          schedules that are searched without regard to those
        effort           simulated tasks for each schedule
        save             where the best plan goes; by default plan.json in the output folder
        output           a JSON file for the whole ranking
        chart            a .png, .svg or Perfetto .json file for a simulated step

      The papers' experiments: optimus_1536, optimus_2048, optimus_3072, optimus_weak_64, _128, _256, _512,
      optimus_dual_11b_5b, _22b_5b, _22b_11b, dip_vlm_s, _m, _l, dip_t2v_s, _l, disttrain_72b.
