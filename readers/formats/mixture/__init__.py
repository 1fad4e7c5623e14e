"""A mix of several data sets, as one."""
