"""From results to finished figures: what notebooks call, and what runs the notebooks."""
