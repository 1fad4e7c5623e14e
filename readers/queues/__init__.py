"""The blob queue, and the records that readers have taken out of one."""
