"""`tissueshift apply`: moving files through a transform from any program."""
