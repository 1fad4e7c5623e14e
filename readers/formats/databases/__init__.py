"""Key-value databases: LMDB, LevelDB, minidb and protodb, and those whose values are whole files."""
