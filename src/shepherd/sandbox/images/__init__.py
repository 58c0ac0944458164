"""Getting a root filesystem into the store, from a directory, an archive, a reference or a Dockerfile."""
