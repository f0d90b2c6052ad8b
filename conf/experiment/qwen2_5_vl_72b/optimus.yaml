# Not yet run. From `optimus plan` on H100s, for 600 to 4,096 tokens and 0 to 3 images. Plan again with your own mix=.
llm: {pp: 16, tp: 2, dp: 2, interleave: 1}
encoders: {pp: 2}
microbatch_size: 1
weights: ${model.name}
evaluation: pipelined
