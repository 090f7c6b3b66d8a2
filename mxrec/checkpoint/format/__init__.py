"""A stored shard as a header and named arrays, wherever those are kept."""
