"""What the subcommands share in reading their arguments: options, input files, and the nets that those name."""
