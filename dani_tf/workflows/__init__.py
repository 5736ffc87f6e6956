"""One module for each command: what it reads, and the files that it writes."""
