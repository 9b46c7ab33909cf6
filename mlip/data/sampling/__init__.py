"""Which frames go into which set, step and rank."""
