"""Object detection. A box is (x1, y1, x2, y2), and a region of interest (RoI) is a box in one image of a batch."""
