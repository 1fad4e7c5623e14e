"""The blob queue, its reader, and the records that readers have taken out of one."""
