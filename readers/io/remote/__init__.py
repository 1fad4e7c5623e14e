"""Files at URLs: a client for each kind of server, the cache of downloads, and the byte source over both."""
