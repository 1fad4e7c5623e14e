"""What the importers of other frameworks' graphs share: a writer of nets, with branches and loops."""
