"""Reading and writing images, tables and stored formats."""
