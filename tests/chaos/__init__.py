"""Real workers under injected faults, and a checker for what they did. `scripts/chaos` runs it."""
