# No rank ever holds the whole model.
weights: ${model.name}
evaluation: pipelined
