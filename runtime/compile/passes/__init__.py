"""What is worked out about a graph before it runs. Each pass is a module."""
