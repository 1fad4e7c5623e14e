"""`bf.DataLoader`. This is the only package that needs PyTorch to be imported."""

try:
    import torch  # noqa: F401
except ImportError as error:
    raise ImportError(f"bf.DataLoader needs PyTorch, which does not load: {error}. Run: pip install torch") from None
