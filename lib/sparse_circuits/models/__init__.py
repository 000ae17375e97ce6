"""Loading a model, gating its attention, and running it."""
