"""What a writer does: it holds its name, uploads sealed files, and frees its disk of them."""
