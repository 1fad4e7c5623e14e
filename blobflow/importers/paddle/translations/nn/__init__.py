"""Rules for the layers that work on feature maps."""
