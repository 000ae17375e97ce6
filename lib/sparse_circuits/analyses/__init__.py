"""The public calls: each checks its arguments, runs the core and returns a result."""
