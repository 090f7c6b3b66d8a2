"""`mxrec import`: a reader for each library describes its tables, and one writer stores them."""
