"""`bf.Workspace` with its checkpoints, the Pipeline that runs a net repeatedly in one, and `bf.infer`."""
