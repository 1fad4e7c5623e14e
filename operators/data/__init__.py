"""Readers, queues, the user's function on each record, and checkpoints."""
