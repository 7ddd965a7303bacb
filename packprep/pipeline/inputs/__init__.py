"""From what the user gave to chunks of work.

"corpus/" -> Found: each file -> Source: with its format and shape -> Parts, gathered in chunks
"""
