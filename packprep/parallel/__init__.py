"""Context parallelism: one batch cut into parts, a part for each rank.

`layouts` says which tokens a rank holds, `parts` cuts them out, and `attention` lets them see those
on the other ranks. Of the segments [a b c d] [e f g h], the first of two ranks holds:

    contiguous: a b c d      ring: a b e f      zigzag: a d e h
"""
