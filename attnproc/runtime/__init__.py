"""What the operations share, and what ties attnproc to the process that it runs in."""
