"""Makes a transformers model treat each segment of a packed batch as if it were alone.

Start with `prepare`, which refuses a model that it does not understand and adds hooks to the rest.
On a call that is not packed, such as generation, the hooks do nothing.

    hooks                run before and after the text model, and hold what the layers share
    boundaries           reads where a call's segments lie
    vocabulary           refuses ids that another tokenizer made

There is a file for each thing in a model that looks along the sequence:

    attention            the attention backend named "packprep"
    recurrent            Mamba, delta-rule and convolution layers start afresh in each segment
    rotary               a RoPE that scales by length sees one segment at a time
    heads                a classifier gives a score for each segment
    loss                 the loss takes a batch's weights, and is refused for rejected answers

`scoring` has `packprep.loss` and `packprep.token_logprobs`, which make logits for targets alone:

    targets              takes over the model's head for one call
    logprobs             computes that head a chunk at a time, with its gradients

`check` proves on real rows that a model keeps segments apart, from the figures of `measure`.
`loading` loads the model that a command names.
"""
