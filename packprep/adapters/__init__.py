"""A batch as another library takes it.

Each `for_` method of a batch or a part calls a function here, which states the boundaries in that
library's terms. transformers also gets an attention backend that reads them, and `prepared` fits
the rest of a model to them.
"""
