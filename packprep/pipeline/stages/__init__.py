"""The tasks of each stage: encode, plan, write."""
