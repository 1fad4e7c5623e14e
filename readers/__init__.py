"""The data path: store -> order -> record format, in worker threads -> the device."""
