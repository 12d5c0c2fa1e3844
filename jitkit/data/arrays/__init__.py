"""IDX, .npy and .npz files."""
