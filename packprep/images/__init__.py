"""Images: all that packprep does for vision-language models."""
