"""Does this model keep packed documents apart?

`fit` compares its tokenizer and positions with the dataset's, and `images` its processor. `measure`
runs a `sample` of real segments packed and one by one, compares logits and gradients, and changes
one segment to see whether the others move. `model` draws the conclusion.
"""
