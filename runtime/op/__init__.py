"""What an operator is: its base class, its arguments, the registry, and what it can reach during a run."""
