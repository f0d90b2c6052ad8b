# If the model needs a pipeline, no rank ever holds all of it.
weights: ${model.name}
evaluation: pipelined
