"""A checkpoint as what it was trained for: a picture or a text goes in, and the answer comes out."""
