"""`packprep plan`: a run of the stages that stops before writing."""
