"""Queues over gRPC: `Workspace.listen` serves them, and `bf.connect` puts entries in them from another process.

The protocol is in `proto/queues.proto`. `client`, `sender` and `calls` are the producer's side; `listener`, `service`
and `producers` are the workspace's. grpcio is imported on first use.
"""
