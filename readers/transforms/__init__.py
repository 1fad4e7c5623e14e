"""What a reader computes for a net. `transform.Transform` is the interface; the rest supports per-sample operators."""
