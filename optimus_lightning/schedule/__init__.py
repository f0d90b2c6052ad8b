"""From a step's calls to each rank's program: task graph, order of actions, lowering, validation and simulation."""
