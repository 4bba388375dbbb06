"""Reading runs from their files: tables, a page, and weights to take away. Only `export` imports torch."""
