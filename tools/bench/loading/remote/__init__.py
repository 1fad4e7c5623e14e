"""Shards on an S3 server, and that server on loopback."""
