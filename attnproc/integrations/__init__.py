"""Other libraries' ways of calling attention, led to `attnproc.attention`."""
