"""Records to documents to rows: the stages of a build."""
