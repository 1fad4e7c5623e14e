"""Arrays whose rows are the records, in memory or in .npy and .npz files."""
