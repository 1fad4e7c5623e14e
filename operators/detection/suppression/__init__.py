"""Non-maximum suppression (NMS): the algorithms, their native loops, and the operators that use them."""
