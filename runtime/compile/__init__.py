"""From a NetDef to rewritten segments: the graph in SSA form, its analysis passes, and its rewrites."""
