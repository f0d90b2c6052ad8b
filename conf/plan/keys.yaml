# `optimus plan --help` explains these. They come before the experiments, which override them.
cluster_file: null
shapes: null
devices: null
batch: null
precision: null
recompute: null
mix: null
profile: null
measure: null
schedules: [auto, optimus, dip, disttrain, phases, balanced, first_stage]
llm: {pp: null, tp: null, ep: null, dp: null, interleave: null}
encoders: {pp: null, tp: null}
microbatch_size: null
unfixed: []
effort: 40000
save: null
output: null
chart: null
