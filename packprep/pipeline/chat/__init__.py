"""Samples to text, with the character ranges that are trained."""
