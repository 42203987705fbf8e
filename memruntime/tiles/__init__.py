"""Arrays larger than a device, a tile at a time: on some managers, or through Dask."""
