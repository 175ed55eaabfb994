"""Seeing the data: pictures, films, and the table and player of a notebook."""
