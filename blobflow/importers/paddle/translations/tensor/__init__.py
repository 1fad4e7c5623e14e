"""Rules for the operators that make, index and reshape tensors."""
