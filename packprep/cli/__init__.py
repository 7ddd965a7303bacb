"""The command line. Start with `main`; each command is the file of its name.

`page` makes the page of `stats --html`, and `shares` the tables of a recipe's mix. `common` and
`progress` hold what the commands share, and `startup` saves them the time of slow imports.
"""
