"""A reader for each source of data. Each returns a `camix.data.Source`."""
