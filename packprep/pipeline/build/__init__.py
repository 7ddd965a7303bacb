"""`packprep build`: a run of the stages whose result is published."""
