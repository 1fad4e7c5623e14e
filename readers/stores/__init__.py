"""Stores, which find a record by its number: the interface, and the base classes that formats build on."""
