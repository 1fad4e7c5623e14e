"""Descriptions of values: dimensions, specs, ragged batches and traced elementwise formulas."""
