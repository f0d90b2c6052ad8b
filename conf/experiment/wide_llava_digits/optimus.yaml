llm:
  interleave: 1
microbatch_size: 16
