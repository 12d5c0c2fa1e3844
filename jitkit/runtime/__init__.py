"""Running a file: at any batch size, and in its format's own runtime."""
