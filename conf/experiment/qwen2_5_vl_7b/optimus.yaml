# Not yet run.
weights: ${model.name}
evaluation: pipelined
