"""Analyses. Each takes `(model, task, ...)`, returns a plain result and never draws."""
