"""File processing: input discovery, prefetching, sharding across processes, output writing and resumption."""
