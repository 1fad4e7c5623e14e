"""Worker processes for the user's Python, which return their results in shared memory."""
