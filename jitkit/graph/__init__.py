"""What needs to see inside a running model: its scores, its head, its frozen part, and faster forms of it."""
