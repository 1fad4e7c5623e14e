"""Thread pools and waits that stay sound under Ctrl-C and fork."""
