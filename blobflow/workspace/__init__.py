"""`bf.Workspace` with its checkpoints, nets that are run again and again in one, and `bf.infer`."""
