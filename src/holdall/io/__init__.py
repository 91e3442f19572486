"""Files as bytes and arrays: atomic writes, spools, array files and the hub."""
