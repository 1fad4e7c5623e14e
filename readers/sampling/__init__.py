"""Which records make up each batch: shuffles, shards, indices and weights."""
