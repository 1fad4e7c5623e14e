"""Recurrent layers, and operators on the sequences of LoD tensors."""
