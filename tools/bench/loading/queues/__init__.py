"""Queues, with the producer in a thread or in another process."""
