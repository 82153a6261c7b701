"""Generating text about pictures."""
