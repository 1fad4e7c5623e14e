"""Loads batches ahead of their consumer: worker threads, collation, the record cache and the transfer to a device."""
