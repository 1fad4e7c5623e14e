"""Real training recipes: S8 and S9 (timm's), CIFAR's, multi-crop, segmentation, and 12-megapixel photos."""
