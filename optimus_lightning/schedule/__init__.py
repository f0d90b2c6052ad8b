"""One schedule representation: task graph, order per stage, transfers, validation, simulation and timeline."""
