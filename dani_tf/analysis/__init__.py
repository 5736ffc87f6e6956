"""In-memory measurements of real scans."""
