"""Self-contained pages and figures, which show the brain and never the face."""
