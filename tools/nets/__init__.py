"""The commands that look at nets and run none: `check`, `inspect` and `convert`."""
