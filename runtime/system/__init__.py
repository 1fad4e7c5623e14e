"""What the machine and the job tell: cgroup limits, ranks, the cache folder and the paths that a net may use."""
