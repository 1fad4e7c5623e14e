"""The data path: bytes -> format -> sampler -> parse and transform in worker threads -> the device."""
