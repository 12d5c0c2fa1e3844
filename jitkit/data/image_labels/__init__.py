"""The labels of image files: from class folders, from their names, or from a table."""
