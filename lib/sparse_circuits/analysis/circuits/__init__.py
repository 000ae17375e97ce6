"""Circuit edges: scoring them by gradients, and evaluating the circuits that they form."""
