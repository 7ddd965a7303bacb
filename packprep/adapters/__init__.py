"""A batch as another library takes it, a file for each library."""
