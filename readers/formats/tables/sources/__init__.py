"""The kinds of table. Most of these modules import pyarrow, so `opening.py` imports them on first use."""
