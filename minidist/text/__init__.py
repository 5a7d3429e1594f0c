"""Tokens to and from text."""
