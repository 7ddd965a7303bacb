"""Does this model keep packed documents apart?

`fit` compares its tokenizer and positions with the dataset's. `model` then runs a `sample` of real
segments packed and one by one, and changes one of them to see whether the others move.
"""
