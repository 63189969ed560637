"""Everything that needs torch: `Loader`, the dataset, tensors, devices and `gather`."""
