"""What records' bytes mean."""
