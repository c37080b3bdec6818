"""The scoring job: files in, files out, on this machine or on Dask."""
