"""Keeps stored shards in a folder, as steps with manifests, beside other readers and writers."""
