"""Parquet files: pyarrow decodes them, but for plain lists of numbers, whose pages a kernel decodes."""
