"""Runs nets. It names no operator type and no file format: passes ask operators for their traits."""
