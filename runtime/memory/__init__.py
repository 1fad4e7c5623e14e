"""Values on their way into and out of blobs, and the host memory that holds them."""
