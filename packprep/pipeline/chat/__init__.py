"""An example to its text, with the ranges of characters that are trained.

Few templates say which text is the assistant's. `template` runs one so that its loop shows where
each turn lies, and `probes`, made-up chats, show whether a way of finding turns can be trusted.

    renderer -> sequences -> chats: dialect -> template -> literals -> turn_finder -> losses

Most chats skip all of that, and fill in one of the `stencils`, chosen by their `outlines`.
"""
