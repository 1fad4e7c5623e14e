"""Data set formats, a folder for each. A format's store finds the records, and its parser turns them into columns."""
