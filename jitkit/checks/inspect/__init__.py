"""What `jitkit inspect` tells of a file."""
