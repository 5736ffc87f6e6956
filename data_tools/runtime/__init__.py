"""The process: its resources, threads, start-up and job array."""
