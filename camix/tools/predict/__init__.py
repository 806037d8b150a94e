"""A finished run as a classifier of new inputs."""
