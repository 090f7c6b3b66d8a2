"""Tables on parameter servers: one shard on each, reached over TensorFlow's own transport.

`store` is the table as the rest of the package sees it, and `stepping` its lookups and updates.
`contents` saves and loads it through `service`, which is the only module that runs on a server.
"""
