"""The base classes of operators that read, and of per-sample operators, which a reader can run for a net."""
