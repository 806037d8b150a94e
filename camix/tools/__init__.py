"""Tools for users' own files and finished models. Nothing outside this folder imports it."""
