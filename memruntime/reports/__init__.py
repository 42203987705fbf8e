"""Where the memory went: as data, as text, and as a timeline."""
