"""Attention: finding it where it is spelt out, and computing it in pieces."""
