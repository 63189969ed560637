"""One epoch on all ranks: steps, filler, resuming and `explain`."""
