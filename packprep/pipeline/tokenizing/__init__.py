"""Text to token ids: fast where that is proved identical, by the reference elsewhere.

The reference is the tokenizers library. A tokenizer of one of the `families` gets an engine
instead, `fast` or `pieces`, and a sample of every batch is still compared with the reference.

    name -> files -> spec -> Encoder, which turns texts into Tokens
"""
