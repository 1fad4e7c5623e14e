"""Operators that decode, resize, crop, augment and normalise images.

DecodeImage reads only the headers, and returns a lazy batch (encoded.py). Crops, resizes and flips are recorded on it
(views.py). When the pixels are needed, codecs/ or gpu/ decodes each file, and warp/ applies all the steps in one pass.
The operators of augment/ record their steps likewise, and edits/ computes those.
"""
