"""Decodes a window of an ordinary JPEG to the same bits as libjpeg-turbo, in less time.

It looks up two Huffman symbols at once, and computes pixels only inside the window. It takes baseline YCbCr in 4:4:4,
4:2:2 or 4:2:0, and declines any other file or any irregularity, so libjpeg-turbo decides what damage means.
tables.py reads the header, huffman.py and pixels.py emit the stages, and decoder.py joins them.
"""
