"""Which of a file's numbers were learned, and which its author computed or chose."""
