"""Getting source rows into memory: through cursors in the files, or a window at a time."""
