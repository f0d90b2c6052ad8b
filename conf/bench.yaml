defaults:
  - _self_
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mode: paced
workload: toy
ranks: null
contenders: null
counts: [uniform, skewed]
microbatches: null
accumulate: null
steps: 2
rounds: 5
seed: 0
timeout: 180
tp: 1
dp: 1
interleave: null
encoder_pp: 1
encoder_tp: 1
llm_layers: null
encoder_layers: null
generator_layers: 0
product_ms: null
slowdown: null
memory_limit: null
precision: 32-true
tp_link: null
dp_link: null
output: null

hydra:
  # The benchmark leaves no folder behind.
  run:
    dir: .
  output_subdir: null
  help:
    template: |
      usage: optimus bench [key=value ...]

      Race our schedules against PyTorch's pipelines, DDP and FSDP2, on the same batches.

        optimus bench                       paced, four ranks
        optimus bench mode=real             real compute, two ranks on two cores
        optimus bench mode=real workload=llava   strategy="optimus" against DDP, on padded chats
        optimus bench mode=gpu              one rank per GPU
        optimus bench counts=skewed 'contenders=[optimus,torch_zbv,ddp]' output=bench.json

      Keys:
        mode          paced (matrix products sleep), real (CPU cores compute) or gpu
        workload      toy, or llava: a Hugging Face model with a frozen tower, in padded batches of 4
        ranks         processes; by default 4 when paced, 2 on CPU cores, one per GPU
        contenders    one or a list of: first_stage, balanced, phases, optimus, disttrain, dip, auto,
                      torch_1f1b, torch_interleaved, torch_zbv, ddp, fsdp2; by default all.
                      For the ablations also optimus_coarse, optimus_pp, optimus_dp, llm_only,
                      dip_segments, dip_unordered, dip_recomputed and disttrain_unordered.
                      With llava: bare (the string alone), auto, ddp, expert_ddp, fsdp2 and llm_only
        counts        images per sample: uniform, skewed, videos, or a list (by default the first two)
        microbatches  samples in the global batch; by default 2 per rank when paced, 16 with llava, else 4
        accumulate    batches in which a rank loads its samples of a step; by default 1, and with llava 4
        steps         timed steps that a contender takes in its turn (2)
        rounds        turns of each contender (5)
        seed          of the weights and the batches (0)
        timeout       seconds that start-up or one step may take (180)
        tp, dp        the LLM's other sizes (1); the remaining ranks are its stages
        interleave    for phases, optimus and auto; by default the planner's choice
        encoder_pp, encoder_tp      the encoder's own plan (1)
        llm_layers, encoder_layers  by default 4 and 2 for each stage
        generator_layers            of a generator behind the LLM (0)
        memory_limit  the bytes of activations that a rank may keep under auto and dip
        precision     32-true, or with llava bf16-mixed
        slowdown      paced: the factor by which the products of rank 1 take longer (1)
        product_ms    paced: the time of one whole matrix product of the LLM (8)
        tp_link, dp_link            paced: [latency in ms, bandwidth in MB/s] of those collectives
        output        path of a JSON file for all figures and measurements
