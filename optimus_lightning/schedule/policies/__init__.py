"""The building blocks of the presets: orders of batches, memory budgets, and rules for the list scheduler."""
