"""A dataset in the forms that other trainers read, made without torch.

`targets` writes a folder from `blocks` of rows. `arrays` gives the rows as NumPy arrays.
"""
