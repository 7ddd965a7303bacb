"""From what the user named to chunks of work, in three steps.

    "corpus/"  --find.py-->  FoundInput  --examine.py-->  Source  --chunks.py-->  Parts, in chunks
                             a file                       with its format         what a task reads
                                                          and its shape

source.py defines those three types, so start there. find.py has a helper for each sort of input:
listing.py and folders.py for a folder or a glob, splits.py for training and held-out files, hub.py
for Hugging Face datasets, and streamed.py for pipes and Python objects. For a build that keeps
columns or has images, kept.py and images.py add to the sources.
"""
