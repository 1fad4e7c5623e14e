"""Imports PaddlePaddle's saved programs. Only `finding` is imported until a program is loaded."""
