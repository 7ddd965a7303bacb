"""`prepare`: hooks on one transformers model, for whatever in it looks along the sequence.

    model        finds the text model inside, refuses what `support` does not know, adds the hooks
    boundaries   reads each call's boundaries, and holds them for the layers
    recurrent    Mamba, delta-rule and convolution layers start afresh in each segment
    rotary       a RoPE that scales by length sees one segment at a time
    images       each segment's images get their own positions and attention
    vocabulary   refuses ids that another tokenizer made
    loss         the model's loss takes a batch's weights, and refuses rejected answers
    heads        a classifier gives a score for each segment

Attention goes through the backend in `transformers_attention`. On a call that is not packed, such
as generation, the hooks do nothing.
"""
