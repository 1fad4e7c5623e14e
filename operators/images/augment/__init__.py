"""Operators that augment images for training, with random numbers that follow the record."""
