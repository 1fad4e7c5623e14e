"""Streams remote shards whose records can be counted only by downloading them, such as TFRecord and tar files."""
