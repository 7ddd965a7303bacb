"""Images: what they add to a sequence, and the pixels that a model takes for them.

    a model's config files -> settings.describe -> a JSON dict, kept in the manifest
    building:  file -> files.measure -> width and height -> Processor.text -> tokens
    loading:   file -> pixels.make_pixels -> pixel_values

The arithmetic is transformers' own. `families` holds the little that is ours for each family of
models. transformers and Pillow are imported only when an image is met.
"""
